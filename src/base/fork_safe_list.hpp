// A list that the child of a fork can read, whatever another thread was doing to it at the time.
#pragma once

#include <atomic>
#include <utility>

namespace softhca {

/// For one writer at a time. Nodes are reused, and never freed.
template <class Value>
class ForkSafeList {
 public:
  class Node {
   public:
    [[nodiscard]] const Value& value() const { return value_; }

   private:
    friend ForkSafeList;
    Value value_;
    std::atomic<bool> live_;
    Node* next_;
    Node* next_free_;
  };

  Node* add(const Value& value) {
    Node* node = free_ != nullptr ? std::exchange(free_, free_->next_free_) : nullptr;
    if (node == nullptr) {
      node = new Node();
      node->next_ = first_.load();
      first_.store(node);
    }
    node->value_ = value;
    node->live_.store(true);
    return node;
  }

  void remove(Node* node) {
    node->live_.store(false);
    node->next_free_ = std::exchange(free_, node);
  }

  template <class Visitor>
  void for_each(Visitor visit) const {
    for (const Node* node = first_.load(); node != nullptr; node = node->next_) {
      if (node->live_.load()) visit(node->value_);
    }
  }

 private:
  std::atomic<Node*> first_{nullptr};
  Node* free_ = nullptr;
};

}  // namespace softhca
