// Scripts and results in words, for traces and for the report of a difference.
#pragma once

#include <string>
#include <string_view>

#include "simulation/differential/script.hpp"

namespace softhca::differential {

constexpr char name_of_side(Side side) { return side == 0 ? 'a' : 'b'; }

std::string_view word_for(Opcode opcode);
std::string_view word_for(Status status);
std::string_view word_for(QpState state);
std::string_view word_for(EventType type);

std::string text_of(const Model& model);
/// Its QPs, without its steps.
std::string text_of(const Script& script);
std::string text_of(const Step& step);

}  // namespace softhca::differential
