#include "link/link.hpp"

#include "fabric/foreign.hpp"
#include "fabric/routing.hpp"

namespace softhca::link {

const Route& refresh(Route& route, const Environment& environment, AdapterState& adapter,
                     const QpRecord& qp, Reason& why) {
  const std::uint32_t stamp = environment.topology() * 2 + qp.connection.paths().path;
  if (route.stamp == stamp) return route;
  const bool foreign = fabric::leaves_fabric(environment.fabric(), adapter, qp.path().address);
  route = foreign ? fabric::depart(adapter, qp.path(), why)
                  : fabric::resolve(environment.fabric(), adapter, qp.path(), qp.destination, why);
  if (foreign || route.reachable) route.stamp = stamp;
  route.foreign = foreign;
  route.reachable = route.reachable && !foreign;
  return route;
}

}  // namespace softhca::link
