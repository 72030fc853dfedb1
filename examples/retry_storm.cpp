// Pulls the cable under a thousand connections. Each retries for half a minute of virtual time.
#include <iostream>
#include <softhca/softhca.hpp>

int main() try {
  constexpr std::uint32_t connections = 1000;
  const auto fabric = softhca::Fabric::create({.adapters = {{"mlx4"}, {"mlx4"}}}).value();
  const auto here = fabric.adapters()[0];
  const auto near_port = here.port(1).value();
  const auto far_port = fabric.adapters()[1].port(1).value();
  const auto domain = here.create_domain().value();
  const auto cq = here.create_cq({.entries = connections}).value();

  // A timeout of 20 is 4.3 s. The far end never answers, so it needs no QPs.
  const softhca::ReadyOptions options{
      .address = near_port.address_of(far_port).value(), .timeout = 20, .retry_count = 7};
  far_port.set_up(false);
  std::vector<softhca::QueuePair> qps;
  for (std::uint32_t i = 0; i < connections; ++i) {
    qps.push_back(domain.create_qp({.send_cq = cq, .capacity = {.send_requests = 1}}).value());
    softhca::check(qps.back().make_ready(options));
    softhca::check(qps.back().post_send({.id = i}));
  }

  std::uint32_t failed = 0;
  softhca::Reason reason;
  while (const auto completion = cq.wait()) {
    if (completion->status == softhca::Status::retries_exceeded) ++failed;
    reason = completion->reason;
  }
  const std::chrono::duration<double> elapsed = fabric.now().time_since_epoch();
  std::cout << failed << " sends failed after " << near_port.counters()["sq_num_to"]
            << " timeouts in " << elapsed.count() << " s\n"
            << softhca::describe(reason) << ": " << softhca::describe(qps[0].diagnose().last_drop)
            << '\n';
} catch (const tl::bad_expected_access<softhca::Reason>& refusal) {
  std::cerr << softhca::describe(refusal.error()) << '\n';
  return 1;
}
