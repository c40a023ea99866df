#pragma once

#include "shim.h"

#include <exception>
#include <string>

// Replies with what `work` returns or, returning false, with the reason why it threw.
template <typename Work> bool answer(lw_reply reply, void *target, Work work) noexcept {
    try {
        const std::string text = work();
        reply(target, text.data(), text.size());
        return true;
    } catch (const std::exception &error) {
        const std::string text = error.what();
        reply(target, text.data(), text.size());
        return false;
    }
}
