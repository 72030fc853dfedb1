// What DEVX's ioctl methods do. Their attributes are listed in ../methods.cpp.
#pragma once

#include "adapter/methods.hpp"

namespace softhca::model::mlx5::devx {

using adapter::Arguments;
using adapter::FindMemory;
using adapter::MethodCall;
using adapter::MethodNeeds;
using adapter::MethodResponse;

Result<MethodResponse> general_command(MethodCall& call);
Result<MethodResponse> create_object(MethodCall& call);
Result<MethodResponse> modify_object(MethodCall& call);
Result<MethodResponse> query_object(MethodCall& call);
Result<MethodResponse> open_answers(MethodCall& call);
Result<MethodResponse> query_later(MethodCall& call);
Result<MethodResponse> register_memory(MethodCall& call);
Result<MethodResponse> query_event_queue(MethodCall& call);
Result<MethodResponse> open_channel(MethodCall& call);
Result<MethodResponse> subscribe(MethodCall& call);

Result<MethodNeeds> needs_of_object(const Arguments& in, const FindMemory& find);
Result<MethodNeeds> needs_of_memory(const Arguments& in, const FindMemory& find);
Result<MethodNeeds> needs_of_subscription(const Arguments& in, const FindMemory& find);

}  // namespace softhca::model::mlx5::devx
