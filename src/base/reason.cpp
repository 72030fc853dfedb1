// The errno of each reason.
#include "softhca/reason.hpp"

namespace softhca {

int Reason::error_number() const {
  int number = EINVAL;
  visit([&]<class Kind>(const Kind& kind) {
    if constexpr (std::is_same_v<Kind, reasons::SystemError> ||
                  std::is_same_v<Kind, reasons::Injected>) {
      number = kind.number;
    } else if constexpr (requires { Kind::error; }) {
      number = Kind::error;
    }
  });
  return number;
}

}  // namespace softhca
