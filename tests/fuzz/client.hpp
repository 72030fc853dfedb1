// A client of a daemon that lives inside the fuzzer, with an adapter of each model. When a client
// goes, another that has been there all along must still be served.
#pragma once

#include <rdma/ib_user_verbs.h>

#include <filesystem>

#include "abi/control/device_file.hpp"
#include "abi/control/lifetime.hpp"
#include "abi/uverbs/requests.hpp"
#include "daemon/service.hpp"
#include "fuzz/fuzz.hpp"
#include "model/catalog.hpp"

namespace softhca {

inline constexpr std::array fuzzed_models{"mlx4", "qedr", "mthca", "rxe", "mlx5"};

class Client {
 public:
  Client() : connection_(daemon::ConnectionId{++last_connection}) {}
  Client(const Client&) = delete;
  ~Client() { service().disconnected(connection_); }

  /// Its memory is a file, so that no address leads into the fuzzer.
  ProcessId attach() {
    control::Message request{.header = {.request = control::Request::attach},
                             .body = to_bytes(control::Attachment{})};
    request.descriptors.push_back(make_shared_file("memory", memory::shared_file_size).value());
    request.descriptors.push_back(duplicate(request.descriptors[0].get()));
    const control::Message reply = call(std::move(request));
    require(reply.header.error == 0, "a client can attach");
    return load_prefix<ProcessId>(reply.body);
  }

  control::FileId open(std::string_view node) {
    control::Message request{.header = {.request = control::Request::open_file}};
    control::append_text(request.body, node);
    const control::Message reply = call(std::move(request));
    require(reply.header.error == 0, "a device opens");
    return reply.header.other_file;
  }

  control::Message write(control::FileId file, std::initializer_list<ByteView> parts,
                         control::FileId named = {}) {
    control::Message request{
        .header = {.request = control::Request::write_file, .file = file, .other_file = named}};
    for (const ByteView part : parts) {
      request.body.insert(request.body.end(), part.begin(), part.end());
    }
    return call(std::move(request));
  }

  control::Message call(control::Message request) {
    auto reply = service().handle({connection_}, request);
    service().step(monotonic_now());
    return reply ? std::move(*reply) : control::Message{.header = {.error = EBUSY}};
  }

  static void require_others_served() {
    static Client& bystander = *new Client;
    static const control::FileId file = (bystander.attach(), bystander.open("uverbs0"));
    const auto command = [](std::uint32_t code, const auto& fields, std::uint16_t out_words) {
      const ib_uverbs_cmd_hdr header{code, (sizeof header + sizeof fields) / 4, out_words};
      const control::Message reply = bystander.write(
          file, {bytes_in(uverbs::CommandPrefix{}), bytes_in(header), bytes_in(fields)});
      require(reply.header.error == 0, "another client is served");
      return reply.header.holder;
    };
    const std::uint32_t domain = command(IB_USER_VERBS_CMD_ALLOC_PD, std::uint64_t{1}, 2);
    command(IB_USER_VERBS_CMD_DEALLOC_PD, domain, 0);
  }

 private:
  struct Directory {
    Directory() { require(::mkdtemp(path.data()) != nullptr, "there is a temporary directory"); }
    ~Directory() { std::filesystem::remove_all(path); }
    std::string path = std::filesystem::temp_directory_path() / "softhca-fuzz-XXXXXX";
  };

  static daemon::Service& service() {
    static const Directory directory;
    static daemon::Service* const started = [] {
      config::Description description{.seed = 1};
      for (const char* name : fuzzed_models) {
        description.adapters.push_back(model::complete({.model = name}).value());
      }
      const GidEntry loopback{{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1}},
                              GidType::roce_v2};
      return daemon::start_service(directory.path, description, {loopback}).value().release();
    }();
    return *started;
  }

  static inline std::uint64_t last_connection = 0;
  daemon::ConnectionId connection_;
};

}  // namespace softhca
