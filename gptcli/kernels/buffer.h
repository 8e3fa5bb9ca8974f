// Working memory that is reused from call to call.
#pragma once

#include <memory>
#include <new>

#include "index.h"

namespace gptcli {

// An array that only grows. It starts on a line of the CPU's cache, so that no vector straddles two.
template <typename Item>
class Buffer {
public:
    // Makes room for `size` items. The old contents may be lost.
    Item* room(Index size) {
        if (size > size_) {
            const Index wanted = size + size_ / 8;  // some needs creep up with every token
            items_.reset(static_cast<Item*>(::operator new(wanted * sizeof(Item), kAlignment)));
            size_ = wanted;
        }
        return data();
    }

    Item* data() const { return items_.get(); }
    Item& operator[](Index index) const { return data()[index]; }

private:
    static constexpr std::align_val_t kAlignment{kCacheLine};
    struct Free {
        void operator()(Item* items) const { ::operator delete(items, kAlignment); }
    };
    std::unique_ptr<Item, Free> items_;
    Index size_ = 0;
};

}  // namespace gptcli
