// CUPTI's callbacks. They tie launches to kernel runs, and record the driver calls that reach no wrapper.
#pragma once

#include "shim/cupti/library.hpp"
#include "shim/cupti/subscription.hpp"

namespace gputrace::shim {

void on_cupti_callback(void* data, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* details);
void enable_callbacks(CUpti_SubscriberHandle subscriber, std::span<const Api> driver_calls);

}  // namespace gputrace::shim
