// The KV cache: the keys and values of earlier tokens, stored as the matrices that attention multiplies by.
//
// It has pages of kPage positions, which slots with the same prefix share until one writes there (Kwon et
// al., "PagedAttention", 2023). An 8-bit cache's values are rounded as they come, with a scale for each
// position. Its keys need a scale for each channel, so they are rounded when their page is full, and only
// tokens in later pages read them so. The 16-bit keys stay for the page's own tokens, to which a caller may
// go back.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "huge_pages.h"
#include "states.h"
#include "weights.h"

namespace gptcli {

// Keys have a row for each position: (position / kTile, head_dim, position % kTile).
// Values have a column for each: (dimension / kTile, position, dimension % kTile).
// In an 8-bit cache, the columns are `paired`.
struct FloatPage {
    float *keys, *values;
};

struct BytePage {
    std::int16_t* keys;
    float* key_scales;
    RoundedKeys rounded_keys;
    float* value_scales;
    std::int8_t* values;
};

// One head of keys and values, in one layer of one sequence.
struct CachedHead {
    Index slot, layer, head;
};

// Cuts `count` numbers off the front of the memory.
template <typename Number>
Number* take(std::byte*& memory, Index count) {
    Number* const taken = reinterpret_cast<Number*>(memory);
    memory += count * sizeof(Number);
    return taken;
}

class Cache {
public:
    Cache(const Architecture& arch, Index slots, Index capacity, Index states, bool quantized)
        : slots(slots),
          capacity(capacity),
          layers(arch.layers_with(Mixer::attention)),
          kv_heads(arch.kv_heads),
          head_dim(arch.head_dim),
          quantized(quantized),
          states(arch, states) {
        require(slots > 0 && capacity > 0, "a cache needs a slot and room for a token");
        const double heads = double(slots) * arch.layers * kv_heads;
        if (heads * (double(capacity) + kPage) * (head_dim + 16.0) > 0x1p56) throw std::bad_alloc();
        for (Index layer = 0, earlier = 0; layer < arch.layers; layer++) {
            first_heads_.push_back(earlier * kv_heads);
            earlier += arch.mixer(layer) == Mixer::attention;
        }
        page_length_ = round_up(std::min(capacity, kPage), kTile);
        pages_ = ceil_div(capacity, page_length_);
        if (quantized) {
            value_tile_stride_ = page_length_ * kTile;
            const Index floats = 2 * round_up(head_dim, kTile) + 2 * page_length_;
            page_bytes_ = key_count() * (sizeof(std::int16_t) + 1) + floats * sizeof(float) + value_count();
        } else {
            // An odd stride keeps the tiles from competing for the same lines of the CPU's cache.
            value_tile_stride_ = (page_length_ / kTile | 1) * kTile * kTile;
            page_bytes_ = (key_count() + value_count()) * sizeof(float);
        }
        const Index bytes = slots * layers * kv_heads * pages_ * page_bytes_;
        memory_.reset(std::calloc(bytes + kCacheLine, 1));  // it costs nothing until it is written
        if (!memory_) throw std::bad_alloc();
        first_page_ = static_cast<std::byte*>(memory_.get()) +
                      -reinterpret_cast<std::uintptr_t>(memory_.get()) % kCacheLine;
        // Huge pages would round up the memory of every slot, which matters where there are many.
        if (slots <= 16 || bytes <= 128 << 20) ask_for_huge_pages(first_page_, bytes);
        page_table_.resize(slots * pages_);
        std::iota(page_table_.begin(), page_table_.end(), 0);
        users_.assign(slots * pages_, 1);
    }

    const Index slots, capacity, layers, kv_heads, head_dim;  // only the layers with attention count
    const bool quantized;
    States states;

    Index page_length() const { return page_length_; }
    Index key_tile_stride() const { return round_up(head_dim, 2) * kTile; }
    Index value_tile_stride() const { return value_tile_stride_; }

    Index pages_in_use() const { return std::ssize(users_) - std::ssize(unused_); }

    FloatPage float_page(const CachedHead& head, Index page) const { return floats_at(start_of(head, page)); }
    BytePage byte_page(const CachedHead& head, Index page) const { return bytes_at(start_of(head, page)); }

    // Gives a slot pages of its own from `start` to `end`, so that it may store those positions.
    void unshare(Index slot, Index start, Index end) {
        for (Index page = start / page_length_; page * page_length_ < end; page++) {
            const Index shared = page_table_[slot * pages_ + page];
            if (users_[shared] > 1)
                copy_page(shared, take_unused(slot, page), 0,
                          std::max<Index>(start - page * page_length_, 0));
        }
    }

    // Stores a position's key and value. `scratch` has room for a key, in whole tiles. Threads may store
    // different heads at once.
    void store(const Kernels& kernels, const CachedHead& head, Index position, const float* key,
               const float* value, std::int16_t* scratch) {
        const Index at = position % page_length_, key_tile = at / kTile * key_tile_stride();
        if (!quantized) {
            const FloatPage page = float_page(head, position / page_length_);
            for (Index d = 0; d < head_dim; d++) page.keys[key_tile + d * kTile + at % kTile] = key[d];
            for (Index d = 0; d < head_dim; d += kTile) {
                std::copy_n(value + d, std::min(kTile, head_dim - d),
                            page.values + d / kTile * value_tile_stride_ + at * kTile);
            }
            return;
        }
        const BytePage page = byte_page(head, position / page_length_);
        page.key_scales[at] = kernels.round_to_shorts(key, head_dim, scratch);
        for (Index d = 0; d < head_dim; d += 2) {
            std::memcpy(page.keys + key_tile + paired(at % kTile, d), scratch + d, 2 * sizeof *scratch);
        }
        std::int8_t* codes = reinterpret_cast<std::int8_t*>(scratch);
        page.value_scales[at] = kernels.round_to_bytes(value, head_dim, codes);
        for (Index tile = 0; tile < ceil_div(head_dim, kTile); tile++) {
            std::int8_t* column = page.values + tile * value_tile_stride_ + paired(0, at);
            for (Index lane = 0; lane < kTile; lane++) column[2 * lane] = codes[tile * kTile + lane];
        }
        if (at == kPage - 1)
            kernels.round_keys(page.keys, page.key_scales, ceil_div(head_dim, 2), page.rounded_keys);
    }

    // Copies the first `length` tokens of a slot to another, which must hold the first `start` already.
    void copy(Index source, Index target, Index length, Index start = 0) {
        require(0 <= source && source < slots && 0 <= target && target < slots && 0 <= start &&
                    start <= length && length <= capacity,
                "the copy reaches outside the cache");
        if (source == target) return;
        for (Index page = start / page_length_; page * page_length_ < length; page++) {
            const Index from = page_table_[source * pages_ + page], to = page_table_[target * pages_ + page];
            const Index first = std::max<Index>(start - page * page_length_, 0);
            const Index end = length - page * page_length_;
            if (end >= page_length_) point(target, page, from);
            else if (users_[to] > 1) copy_page(from, take_unused(target, page), 0, end);
            else copy_page(from, to, first, end);
        }
    }

private:
    Index key_count() const { return page_length_ / kTile * key_tile_stride(); }
    Index value_count() const { return ceil_div(head_dim, kTile) * value_tile_stride_; }

    // A stored page holds every head of every layer.
    std::byte* start_of(Index stored, Index head) const {
        return first_page_ + (stored * layers * kv_heads + head) * page_bytes_;
    }
    std::byte* start_of(const CachedHead& head, Index page) const {
        return start_of(page_table_[head.slot * pages_ + page], first_heads_[head.layer] + head.head);
    }

    FloatPage floats_at(std::byte* memory) const {
        return {take<float>(memory, key_count()), take<float>(memory, value_count())};
    }
    BytePage bytes_at(std::byte* memory) const {
        const Index channels = round_up(head_dim, kTile);
        return {take<std::int16_t>(memory, key_count()),
                take<float>(memory, page_length_),
                {take<std::int8_t>(memory, key_count()), take<float>(memory, channels),
                 take<float>(memory, channels)},
                take<float>(memory, page_length_),
                take<std::int8_t>(memory, value_count())};
    }

    // Makes a slot's page this stored one.
    void point(Index slot, Index page, Index stored) {
        Index& entry = page_table_[slot * pages_ + page];
        users_[stored]++;
        if (--users_[entry] == 0) unused_.push_back(entry);
        entry = stored;
    }

    // While any page is shared, another is unused.
    Index take_unused(Index slot, Index page) {
        const Index stored = unused_.back();
        unused_.pop_back();
        point(slot, page, stored);
        return stored;
    }

    // Copies some positions of a page that is not full, and so has no rounded keys yet.
    void copy_page(Index source, Index target, Index start, Index end) const {
        for (Index head = 0; head < layers * kv_heads; head++) {
            std::byte *const from = start_of(source, head), *const to = start_of(target, head);
            if (!quantized) {
                copy_positions(floats_at(from), floats_at(to), start, end);
                continue;
            }
            const BytePage old = bytes_at(from), copied = bytes_at(to);
            copy_positions(old, copied, start, end);
            std::copy(old.key_scales + start, old.key_scales + end, copied.key_scales + start);
            std::copy(old.value_scales + start, old.value_scales + end, copied.value_scales + start);
        }
    }

    template <typename Page>
    void copy_positions(const Page& from, const Page& to, Index start, Index end) const {
        // Whole tiles. The source has the same before `start`, and what follows `end` is never read.
        const Index first = start / kTile, tiles = ceil_div(end, kTile) - first;
        std::copy_n(from.keys + first * key_tile_stride(), tiles * key_tile_stride(),
                    to.keys + first * key_tile_stride());
        for (Index tile = 0; tile < ceil_div(head_dim, kTile); tile++) {
            const Index at = tile * value_tile_stride_ + first * kTile * kTile;
            std::copy_n(from.values + at, tiles * kTile * kTile, to.values + at);
        }
    }

    std::unique_ptr<void, void (*)(void*)> memory_{nullptr, std::free};
    std::byte* first_page_;
    Index page_length_, pages_, page_bytes_, value_tile_stride_;
    std::vector<Index> first_heads_;  // of each of the model's layers, within a stored page
    std::vector<Index> page_table_;   // (slots, pages): the stored page that each reads
    std::vector<Index> users_;        // for each stored page, the slots that read it
    std::vector<Index> unused_;       // the stored pages that none reads
};

}  // namespace gptcli
