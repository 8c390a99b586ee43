// Everything that the table's CUDA lines name.
#pragma once

#include "shim/api/lookups.hpp"
#include "shim/cuda/devices.hpp"
#include "shim/cuda/kernels.hpp"
#include "shim/cuda/memory.hpp"
#include "shim/cuda/refusals.hpp"
#include "shim/cuda/repeated_launch.hpp"
#include "shim/cuda/streams.hpp"
#include "shim/graphs/graphs.hpp"
