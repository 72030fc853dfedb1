// A capture file in the pcapng format, with an interface for each port.
#pragma once

#include <map>

#include "fabric/capture/block_file.hpp"

namespace softhca::fabric {

struct CapturedPacket {
  /// The port's name.
  std::string interface;
  LinkLayer link_layer{};
  bool inbound = false;
  /// Since 1970.
  Duration time{};
  /// From the link's first header to the ICRC, or to the end of a raw frame.
  ByteView frame;
  std::string comment;
  /// Packets that are missing just before this one.
  std::uint64_t missing = 0;
};

class Pcapng {
 public:
  static Result<Pcapng> create(const std::string& path);

  /// The packet is in the file after the next flush at the latest.
  Result<> add(const CapturedPacket& packet);
  Result<> flush() { return file_.flush(); }

 private:
  explicit Pcapng(BlockFile file) : file_(std::move(file)) {}
  std::uint32_t interface_of(const CapturedPacket& packet);

  BlockFile file_;
  std::map<std::string, std::uint32_t> interfaces_;
};

}  // namespace softhca::fabric
