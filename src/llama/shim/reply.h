#pragma once

#include <exception>
#include <string>

// Hands a string to Rust, which copies it.
using Reply = void (*)(void *target, const char *text, size_t size);

// Replies with what `work` returns or, returning false, with the reason why it threw.
template <typename Work> bool answer(Reply reply, void *target, Work work) noexcept {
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
