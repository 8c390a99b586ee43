// Everything that the table's NCCL lines name.
#pragma once

#include "shim/nccl/collectives.hpp"
#include "shim/nccl/communicators.hpp"
#include "shim/nccl/waits.hpp"
