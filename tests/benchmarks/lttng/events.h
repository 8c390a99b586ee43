// The fields that the shim records for a launch, as LTTng-UST tracepoints. LTTng includes this file several times.
#undef LTTNG_UST_TRACEPOINT_PROVIDER
#define LTTNG_UST_TRACEPOINT_PROVIDER launches
#undef LTTNG_UST_TRACEPOINT_INCLUDE
#define LTTNG_UST_TRACEPOINT_INCLUDE "tests/benchmarks/lttng/events.h"

#if !defined(LAUNCH_EVENTS_H) || defined(LTTNG_UST_TRACEPOINT_HEADER_MULTI_READ)
#define LAUNCH_EVENTS_H
#include <lttng/tracepoint.h>

// clang-format off
LTTNG_UST_TRACEPOINT_EVENT(launches, enter,
  LTTNG_UST_TP_ARGS(const void*, site, const void*, kernel, const void*, stream, int, device, const unsigned*, geometry),
  LTTNG_UST_TP_FIELDS(
    lttng_ust_field_integer_hex(uintptr_t, site, (uintptr_t)site)
    lttng_ust_field_integer_hex(uintptr_t, kernel, (uintptr_t)kernel)
    lttng_ust_field_integer_hex(uintptr_t, stream, (uintptr_t)stream)
    lttng_ust_field_integer(int, device, device)
    lttng_ust_field_array(unsigned, geometry, geometry, 7)))

LTTNG_UST_TRACEPOINT_EVENT(launches, leave,
  LTTNG_UST_TP_ARGS(int, result, const void*, arguments, unsigned, size),
  LTTNG_UST_TP_FIELDS(
    lttng_ust_field_integer(int, result, result)
    lttng_ust_field_sequence(char, arguments, (const char*)arguments, unsigned, size)))
// clang-format on

#endif
#include <lttng/tracepoint-event.h>
