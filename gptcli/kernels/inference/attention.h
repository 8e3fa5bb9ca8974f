// softmax(QKᵀ/√d)V over the cache, for tokens of any mix of sequences.
//
// Each page of the cache gives a query a partial result, and these are then merged (Dao et al.,
// "Flash-Decoding", 2023). Pages start at fixed positions, so it does not matter which thread takes which.
#pragma once

#include <span>
#include <vector>

#include "../buffer.h"
#include "../thread_pool.h"
#include "cache.h"

namespace gptcli {

struct FedToken {
    Index id, slot, position;
    bool wanted;          // whether the caller asked for its result
    Index before, after;  // the recurrent state that it reads, and the one that it writes
};

constexpr Index kQueriesPerRun = 24;

// Prefetches the start of each tile. These streams are too short for the CPU to notice them in time.
template <typename Number>
void prefetch_tiles(const Number* matrix, Index tile_stride, Index tiles, Index count) {
    for (Index tile = 0; tile < tiles; tile++) {
        for (Index i = 0; i < count; i += kCacheLine / sizeof(Number))
            __builtin_prefetch(matrix + tile * tile_stride + i, 0, 2);
    }
}

class Attention {
public:
    Attention(const Architecture& arch, const Kernels& kernels, ThreadPool& pool)
        : arch_(arch), kernels_(kernels), pool_(pool), scratch_(pool.threads()) {}

    // Stores the keys and values in `qkv`, which is (tokens, qkv_width).
    void store(Cache& cache, Index layer, std::span<const FedToken> tokens, const float* qkv) {
        const Index dim = arch_.head_dim, count = std::ssize(tokens);
        for (Scratch& scratch : scratch_) scratch.shorts.room(round_up(dim, kTile));
        pool_.run(arch_.kv_heads, 64 * count * arch_.kv_heads * dim, [&](Index head, Index thread) {
            for (Index t = 0; t < count; t++) {
                const float* key = qkv + t * arch_.qkv_width() + arch_.first_key() + head * dim;
                cache.store(kernels_, {tokens[t].slot, layer, head}, tokens[t].position, key,
                            key + arch_.kv_heads * dim, scratch_[thread].shorts.data());
            }
        });
    }

    // (tokens, qkv_width) -> (tokens, query_width)
    void attend(const Cache& cache, Index layer, std::span<const FedToken> tokens, const float* qkv,
                float* out) {
        find_runs(cache, layer, tokens, qkv, out);
        const Index runs = std::ssize(runs_), window = arch_.window(layer);
        Index queries = 0, pages = 0, longest = 0, cost = 0;
        for (const Run& run : runs_) {
            const Index visible = run.tokens.back().position + 1;
            queries = std::max(queries, run.queries);
            pages = std::max(pages, run.pages);
            longest = std::max(longest, std::min(visible, cache.page_length()));
            cost += 4 * run.queries * std::min(visible, window) * arch_.head_dim;
        }
        const Index run_size = pages * partial_size(queries);
        for (Scratch& scratch : scratch_) {
            scratch.scores.room(std::max(queries * round_up(longest, kTile), pages));
            scratch.partials.room(run_size);
            scratch.scales.room(queries);
            if (cache.quantized)
                scratch.shorts.room(queries * round_up(std::max(longest, arch_.head_dim), kTile));
        }
        const auto take_page = [&](const Run& run, Index index, float* partials, Index thread) {
            attend_page(cache, layer, run, run.first_page + index, partial_at(partials, run, index),
                        scratch_[thread]);
        };

        if (pages == 1 || runs >= 8 * pool_.threads()) {
            return pool_.run(runs, cost, [&](Index task, Index thread) {
                float* partials = scratch_[thread].partials.data();
                for (Index index = 0; index < runs_[task].pages; index++)
                    take_page(runs_[task], index, partials, thread);
                merge(runs_[task], partials, scratch_[thread].scores.data());
            });
        }
        // There are too few runs to keep the threads evenly busy, so each page is a task.
        float* partials = shared_partials_.room(runs * run_size);
        pool_.run(runs * pages, cost, [&](Index task, Index thread) {
            const Index run = task / pages, index = task % pages;
            if (index < runs_[run].pages) take_page(runs_[run], index, partials + run * run_size, thread);
        });
        pool_.run(runs, 4 * runs * run_size, [&](Index run, Index thread) {
            merge(runs_[run], partials + run * run_size, scratch_[thread].scores.data());
        });
    }

private:
    // Neighbouring tokens in one page of a sequence. Their queries for one KV head read the cache together.
    struct Run {
        std::span<const FedToken> tokens;
        Index head, queries;
        Index first_page, pages;  // the pages that the run can see
        const float* qkv;
        float* out;
    };

    // One page's partial result for the queries of a run, in `partial_size` floats.
    struct Partial {
        float* sums;  // (queries, head_dim): the values, weighted by exp(score - largest)
        float *largest, *totals;
    };
    Index partial_size(Index queries) const { return round_up(queries * (arch_.head_dim + 2), kTile); }
    Partial partial_at(float* partials, const Run& run, Index index) const {
        float* sums = partials + index * partial_size(run.queries);
        float* largest = sums + run.queries * arch_.head_dim;
        return {sums, largest, largest + run.queries};
    }

    // The positions of a page that a run reads: `count` of them, after the `skipped` that no window reaches.
    struct PageSlice {
        Index page, skipped, count, window;
        Index stride() const { return round_up(count, kTile); }
    };

    // A thread's buffers, with a row for every query of a run.
    struct Scratch {
        Buffer<float> scores, partials, scales;
        Buffer<std::int16_t> shorts;
    };

    void find_runs(const Cache& cache, Index layer, std::span<const FedToken> tokens, const float* qkv,
                   float* out) {
        const Index sharing = arch_.queries_per_key(), window = arch_.window(layer),
                    length = cache.page_length();
        runs_.clear();
        for (Index first = 0, end = 0; first < std::ssize(tokens); first = end) {
            end = first + 1;
            while (end < std::ssize(tokens) && tokens[end].slot == tokens[first].slot &&
                   tokens[end].position % length && (end + 1 - first) * sharing <= kQueriesPerRun) {
                end++;
            }
            const Index position = tokens[first].position,
                        first_page = std::max<Index>(position + 1 - window, 0) / length;
            runs_.push_back({tokens.subspan(first, end - first), 0, (end - first) * sharing, first_page,
                             position / length + 1 - first_page, qkv + first * arch_.qkv_width(),
                             out + first * arch_.query_width()});
        }
        // One head's runs come together, while its keys and values are in the CPU's cache.
        for (Index i = 0, count = std::ssize(runs_); i < count * (arch_.kv_heads - 1); i++) {
            runs_.push_back(runs_[i]);
            runs_.back().head++;
        }
    }

    const float* query(const Run& run, Index index) const {
        const Index sharing = arch_.queries_per_key();
        return run.qkv + index / sharing * arch_.qkv_width() +
               (run.head * sharing + index % sharing) * arch_.query_stride();
    }

    void attend_page(const Cache& cache, Index layer, const Run& run, Index page, const Partial& partial,
                     const Scratch& scratch) const {
        const Index window = arch_.window(layer), start = page * cache.page_length();
        const Index skipped = std::max<Index>(run.tokens[0].position + 1 - window - start, 0) / kTile * kTile;
        const Index end = std::min(run.tokens.back().position + 1 - start, cache.page_length());
        const PageSlice slice{page, skipped, end - skipped, window};
        if (cache.quantized) attend_bytes(cache, layer, run, slice, partial, scratch);
        else attend_floats(cache, layer, run, slice, partial, scratch);
    }

    void attend_floats(const Cache& cache, Index layer, const Run& run, const PageSlice& slice,
                       const Partial& partial, const Scratch& scratch) const {
        const Index dim = arch_.head_dim, stride = slice.stride(), value_tiles = ceil_div(dim, kTile);
        const FloatPage page = cache.float_page({run.tokens[0].slot, layer, run.head}, slice.page);
        const float* keys = page.keys + slice.skipped / kTile * cache.key_tile_stride();
        const float* values = page.values + slice.skipped * kTile;
        prefetch_tiles(keys, cache.key_tile_stride(), std::min<Index>(4, stride / kTile), 128);
        prefetch_tiles(values, cache.value_tile_stride(), value_tiles, 128);

        float *scores = scratch.scores.data(), *queries = partial.sums;  // which are written last
        const float scale = arch_.attention_scale();
        for (Index q = 0; q < run.queries; q++) {
            std::transform(query(run, q), query(run, q) + dim, queries + q * dim,
                           [&](float x) { return x * scale; });
        }
        kernels_.multiply_floats(
            {keys, cache.key_tile_stride(), stride, dim, queries, dim, run.queries, {scores, stride}}, 0,
            stride / kTile);
        exponentiate_scores(run, slice, nullptr, partial, scores);
        const Output sums{partial.sums, dim};
        kernels_.multiply_floats(
            {values, cache.value_tile_stride(), dim, slice.count, scores, stride, run.queries, sums}, 0,
            value_tiles);
    }

    void attend_bytes(const Cache& cache, Index layer, const Run& run, const PageSlice& slice,
                      const Partial& partial, const Scratch& scratch) const {
        const Index dim = arch_.head_dim, padded_dim = round_up(dim, kTile), stride = slice.stride();
        const Index own_page = run.first_page + run.pages - 1, key_stride = cache.key_tile_stride();
        const CachedHead head{run.tokens[0].slot, layer, run.head};
        const BytePage page = cache.byte_page(head, slice.page);
        const Index first_key = slice.skipped / kTile * key_stride;
        const std::int8_t* values = page.values + slice.skipped * kTile;
        const float* value_scales = page.value_scales + slice.skipped;
        float *scores = scratch.scores.data(), *scales = scratch.scales.data();
        std::int16_t* shorts = scratch.shorts.data();
        prefetch_tiles(value_scales, 0, 1, slice.count);

        const float scale = arch_.attention_scale();
        const auto round_query = [&](Index q, const float* x) {
            scales[q] = scale * kernels_.round_to_shorts(x, dim, shorts + q * padded_dim);
        };
        const auto times_keys = [&]<typename Code>(const Code* keys, const float* key_scales,
                                                   const float* shifts, const void* upcoming) {
            const Output output{scores, stride, nullptr, shifts};
            return ShortProduct<Code>{keys + first_key, key_scales, key_stride, stride,
                                      ceil_div(dim, 2), shorts,     scales,     padded_dim,
                                      run.queries,      output,     upcoming};
        };
        const void* after_values = values;
        if (slice.page == own_page) {
            if (run.tokens.size() == 1) {
                prefetch_tiles(page.keys + first_key, key_stride, stride / kTile, key_stride);
                prefetch_tiles(values, cache.value_tile_stride(), padded_dim / kTile, slice.count * kTile);
            }
            for (Index q = 0; q < run.queries; q++) round_query(q, query(run, q));
            kernels_.multiply_shorts(
                times_keys(page.keys, page.key_scales + slice.skipped, nullptr, page.keys + first_key));
        } else {
            float *scaled = partial.sums, *shifts = partial.totals;  // which are written later
            for (Index q = 0; q < run.queries; q++) {
                shifts[q] = scale * kernels_.scale_query(page.rounded_keys, query(run, q), dim, scaled);
                round_query(q, scaled);
            }
            kernels_.multiply_bytes(times_keys(page.rounded_keys.codes, nullptr, shifts, values));
            const BytePage next = cache.byte_page(head, slice.page + 1);
            prefetch_tiles(next.rounded_keys.scales, 0, 1, 2 * padded_dim);  // and the centers
            if (slice.page + 1 < own_page) after_values = next.rounded_keys.codes;
        }

        exponentiate_scores(run, slice, value_scales, partial, scores);
        for (Index q = 0; q < run.queries; q++) {
            scales[q] = kernels_.round_to_shorts(scores + q * stride, slice.count, shorts + q * stride);
        }
        const Output sums{partial.sums, dim};
        kernels_.multiply_bytes({values, nullptr, cache.value_tile_stride(), dim, ceil_div(slice.count, 2),
                                 shorts, scales, stride, run.queries, sums, after_values});
    }

    // Turns scores into the values' weights. Masked positions get exactly 0, which changes no bit of
    // a sum.
    void exponentiate_scores(const Run& run, const PageSlice& slice, const float* factors,
                             const Partial& partial, float* scores) const {
        const Index sharing = arch_.queries_per_key(), first = slice.page * kPage + slice.skipped;
        for (Index q = 0; q < run.queries; q++) {
            const Index after = run.tokens[q / sharing].position + 1 - first;
            const Index end = std::min(after, slice.count),
                        begin = std::clamp<Index>(after - slice.window, 0, end);
            float* row = scores + q * slice.stride();
            const Exponentials found =
                kernels_.exponentiate(row + begin, end - begin, factors ? factors + begin : nullptr);
            partial.largest[q] = found.largest;
            partial.totals[q] = found.total;
            std::fill(row, row + begin, 0.0f);
            std::fill(row + end, row + slice.count, 0.0f);
        }
    }

    // Merges the partial results. A page that a query cannot see has a weight of exactly 0.
    void merge(const Run& run, float* partials, float* weights) const {
        const Index dim = arch_.head_dim, sharing = arch_.queries_per_key();
        for (Index q = 0; q < run.queries; q++) {
            for (Index index = 0; index < run.pages; index++)
                weights[index] = partial_at(partials, run, index).largest[q];
            if (run.pages == 1) weights[0] = 1;
            else kernels_.exponentiate(weights, run.pages, nullptr);
            float total = 0;
            for (Index index = 0; index < run.pages; index++)
                total += weights[index] * partial_at(partials, run, index).totals[q];

            float* result =
                run.out + q / sharing * arch_.query_width() + (run.head * sharing + q % sharing) * dim;
            std::fill_n(result, dim, 0.0f);
            for (Index index = 0; index < run.pages; index++) {
                const float* sums = partial_at(partials, run, index).sums + q * dim;
                const float share = weights[index] / total;
                for (Index i = 0; i < dim; i++) result[i] += sums[i] * share;
            }
        }
    }

    const Architecture& arch_;
    const Kernels& kernels_;
    ThreadPool& pool_;
    std::vector<Run> runs_;
    Buffer<float> shared_partials_;
    std::vector<Scratch> scratch_;  // one for each thread
};

}  // namespace gptcli
