// Answers that travel with a reply, to the questions that librdmacm is about to ask.
// It follows an event with up to three queries, and asks for a QP's attributes state by state.
#pragma once

#include <optional>

#include "abi/ucma/abi.hpp"
#include "base/bytes.hpp"

namespace softhca::ucma {

/// A QUERY with its option, or an INIT_QP_ATTR with its state. Neither changes anything.
struct Question {
  std::uint32_t command;
  std::uint32_t id;
  std::uint32_t detail;

  bool operator==(const Question&) const = default;
};

/// A reply's body is this, the response's bytes, and then the prefetched answers.
struct ReplyPrefix {
  std::uint64_t address;
  std::uint64_t size;
};

struct AnswerPrefix {
  Question question;
  std::uint32_t size;
};

inline void add_answer(Bytes& answers, const Question& question, ByteView answer) {
  const AnswerPrefix prefix{question, static_cast<std::uint32_t>(answer.size())};
  answers.insert(answers.end(), bytes_in(prefix).begin(), bytes_in(prefix).end());
  answers.insert(answers.end(), answer.begin(), answer.end());
}

inline std::optional<ByteView> find_answer(ByteView answers, const Question& question) {
  while (answers.size() >= sizeof(AnswerPrefix)) {
    const auto prefix = load<AnswerPrefix>(answers.data());
    answers = answers.subspan(sizeof prefix);
    if (prefix.size > answers.size()) break;
    if (prefix.question == question) return answers.first(prefix.size);
    answers = answers.subspan(prefix.size);
  }
  return std::nullopt;
}

}  // namespace softhca::ucma
