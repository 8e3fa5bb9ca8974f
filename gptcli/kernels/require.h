// The check of an argument. Python sees a failure as a ValueError.
#pragma once

#include <stdexcept>
#include <string>

namespace gptcli {

void require(bool condition, const auto& message) {
    if (!condition) throw std::invalid_argument(message);
}

}  // namespace gptcli
