// The Python module gptcli.kernels.training._training. It checks every shape and index for the kernels.
#include "../binding.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>

#include <span>

#include "backprop.h"
#include "instruction_sets.h"
#include "optimizer.h"

namespace gptcli::training {
namespace {

using Floats = Array<float>;
using Bf16s = Array<const std::int16_t, nb::ndim<2>>;  // as bits
using Ids = Array<const std::int64_t, nb::ndim<1>>;
constexpr std::int64_t kIgnored = -100;

Names set_names() {
    Names names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
}

const InstructionSet& find_set(Name name) { return instruction_sets()[index_of(name, set_names())]; }

Names format_names(Name set) {
    constexpr const char* kNames[] = {"fp32", "bf16", "int16", "int8"};  // in the order of Format
    Names names;
    for (const Format format : find_set(set).formats) names.push_back(kNames[int(format)]);
    return names;
}

const Operations& operations_for(Name set) { return *find_set(set).operations; }

Format format_for(Name set, Name name) { return find_set(set).formats[index_of(name, format_names(set))]; }

Format float_format_for(Name set, Name name) {
    require(name != "int8", "only frozen matrices can be int8");
    return format_for(set, name);
}

Matrix as_matrix(const Floats& array) {
    require((array.ndim() == 1 || array.ndim() == 2) && array.size() > 0, "expected a vector or a matrix");
    const Index columns = array.shape(array.ndim() - 1);
    return {array.data(), Index(array.size()) / columns, columns, columns};
}

struct BoundBatch {
    BoundBatch(Ids tokens, Ids lengths, std::array<Floats, 2> tables, float dropout, std::uint64_t seed,
               bool adapter_dropout)
        : tables(tables), batch{.dropout = dropout, .seed = seed, .adapter_dropout = adapter_dropout} {
        batch.tokens.assign(tokens.data(), tokens.data() + tokens.size());
        batch.position_tables = {as_matrix(tables[0]), as_matrix(tables[1])};
        require(tokens.size() > 0, "the batch is empty");
        require(dropout >= 0 && dropout < 1, "dropout must be at least 0 and below 1");
        for (const Index length : std::span(lengths.data(), lengths.size())) {
            require(length > 0 && length <= Index(tokens.size()) - batch.starts.back(),
                    "a length is out of range");
            batch.starts.push_back(batch.starts.back() + length);
            for (Index position = 0; position < length; ++position)
                batch.positions.push_back(position), batch.gaps.push_back(position > 0);
        }
        require(batch.positions.size() == tokens.size(), "the lengths do not add up to the tokens");
    }

    // Makes the batch's one sequence a prefix tree, whose rows have these positions.
    void branch(Ids positions) {
        require(batch.sequences() == 1 && positions.size() == batch.tokens.size(), "a tree is one sequence");
        std::vector<Index> path;  // the last row's ancestors, and itself
        std::vector<Range> skipped;
        for (const Index position : std::span(positions.data(), positions.size())) {
            require(position >= 0 && position <= std::ssize(path), "a row of the tree has no parent");
            const Index row = std::ssize(skipped), after_parent = position ? path[position - 1] + 1 : 0;
            const bool continues = position > 0 && after_parent == row;
            skipped.push_back(continues ? skipped.back() : Range{after_parent, row - after_parent});
            batch.gaps[row] = position ? row - path[position - 1] : 0;
            path.resize(position);
            path.push_back(row);
        }
        batch.positions.assign(positions.data(), positions.data() + positions.size());
        batch.skipped = std::move(skipped);
    }

    const std::array<Floats, 2> tables;  // held so that their memory outlives us
    Batch batch;
};

class BoundBackprop {
public:
    BoundBackprop(nb::handle arch, Name instruction_set, Name precision, bool checkpointing)
        : instruction_set(instruction_set),
          backprop(read_architecture(arch), operations_for(instruction_set),
                   float_format_for(instruction_set, precision), checkpointing) {}

    template <class Values>
    void add(Name name, Values values, bool trained) {
        require(!trained || std::is_same_v<Values, Floats>, "a trained parameter must be float32");
        editable_weights().add(name, as_parameter(values), trained);
        held.emplace_back(values);
    }

    template <class Values>
    void add_packed(Name name, Values values, Name format, bool backward, Index threads) {
        const Parameter matrix = as_parameter(values);
        const Format narrow = format_for(instruction_set, format);
        ThreadPool::with_torch_threads(threads, [&](ThreadPool& pool) {
            editable_weights().add_packed(name, matrix, narrow, backward, pool);
        });
    }

    void keep_in_fp32(Name name) { editable_weights().in_fp32.insert(name); }

    void attend_far_in_bf16() {
        format_for(instruction_set, "bf16");  // which refuses a CPU without it
        editable_weights().attends_far_in_bf16 = true;
    }

    void add_adapter(Name layer, Name a, Name b, Index rank, Index first, Index count, float scale,
                     float dropout) {
        require(first >= 0 && first < 1 << 30 && count < 1 << 30, "an adapter's outputs are out of range");
        require(dropout >= 0 && dropout < 1, "dropout must be at least 0 and below 1");
        const Index site = 2 * backprop.arch.layers + ++adapters;
        editable_weights().adapters[layer].push_back({a, b, rank, {first, count}, scale, dropout, site});
    }

    void loss(const BoundBatch& bound, Ids targets, Floats losses, std::optional<Floats> gradients,
              float scale, Schedule schedule) {
        const Batch& batch = checked(bound, schedule);
        const Targets scoring = checked(targets, std::nullopt, losses, std::ssize(batch.tokens));
        float* const sums = checked(gradients);
        run([&] {
            kept = nullptr;
            backprop.loss(batch, scoring, sums, scale, schedule);
        });
    }

    void forward(std::shared_ptr<const BoundBatch> bound, Floats states, bool keep, Schedule schedule) {
        const Batch& batch = checked(*bound, schedule);
        const Matrix result = checked(states, std::ssize(batch.tokens));
        require(!keep || backprop.weights.size > 0, "the model has nothing to train");
        run([&] {
            kept = nullptr;
            backprop.forward(batch, result, keep, schedule);
            if (keep) kept = bound;
        });
    }

    bool has_kept(const BoundBatch& bound) {
        return without_gil(mutex, [&] { return kept.get() == &bound; });
    }

    void backward(const BoundBatch& bound, Floats d_states, Floats gradients) {
        const Matrix d = checked(d_states, std::ssize(bound.batch.tokens));
        float* const sums = checked(gradients);
        run([&] {
            require(kept.get() == &bound, "backward must follow the forward pass of its batch");
            kept = nullptr;
            backprop.backward(d, sums);
        });
    }

    void score(Floats states, Ids targets, std::optional<Floats> weights, Floats losses, bool backward,
               std::optional<Floats> gradients, Index threads) {
        const Matrix rows = checked(states, targets.size());
        const Targets scoring = checked(targets, weights, losses, rows.rows);
        float* const sums = checked(gradients);
        run([&] { backprop.score(rows, scoring, backward, sums, threads); });
    }

    void distil(Floats states, Ids targets, Floats teacher_logits, float share, bool reverse, Floats losses,
                bool backward, std::optional<Floats> gradients, Index threads) {
        const Matrix rows = checked(states, targets.size());
        Targets scoring = checked(targets, std::nullopt, losses, rows.rows);
        scoring.teacher = {checked_logits(teacher_logits, rows.rows).data, share, reverse};
        float* const sums = checked(gradients);
        run([&] { backprop.score(rows, scoring, backward, sums, threads); });
    }

    void logits(Floats states, Floats result, Index threads) {
        const Matrix rows = checked(states, as_matrix(states).rows), y = checked_logits(result, rows.rows);
        run([&] { backprop.logits(y, rows, threads); });
    }

    void free_buffers(Index checkpointing) {
        require(checkpointing >= 0, "checkpointing is negative");
        run([&] {
            kept = nullptr;
            backprop.free_buffers(checkpointing);
        });
    }

private:
    static Parameter as_parameter(const Floats& array) { return {as_matrix(array)}; }
    static Parameter as_parameter(const Bf16s& array) {
        require(array.size() > 0, "expected a matrix");
        const Index rows = array.shape(0), columns = array.shape(1);
        return {{nullptr, rows, columns, columns}, reinterpret_cast<const std::uint16_t*>(array.data())};
    }

    Weights& editable_weights() {
        require(!has_run, "parameters must be added before the first pass");
        return backprop.weights;
    }

    template <class Work>
    void run(const Work& work) {
        has_run = true;
        without_gil(mutex, work);
    }

    void require_known(Index token) const {
        if (token < 0 || token >= backprop.arch.vocab_size)
            throw std::out_of_range("a token is outside the vocabulary");
    }

    const Batch& checked(const BoundBatch& bound, Schedule schedule) const {
        const Architecture& arch = backprop.arch;
        const Index time = std::ranges::max(bound.batch.positions) + 1;
        const bool rope = arch.positions == Positions::rope;
        require(time <= arch.context, "a sequence is longer than the context");
        for (Index layer = 0; layer < arch.layers && !bound.batch.skipped.empty(); ++layer)
            require(arch.window(layer) >= bound.batch.starts.back(), "a prefix tree is longer than a window");
        for (const Matrix table : bound.batch.position_tables)
            require(table.rows >= time && table.columns == (rope ? arch.rotary_width() : arch.width),
                    "a position table has the wrong shape");
        for (const Index token : bound.batch.tokens) require_known(token);
        require(schedule.threads > 0 && schedule.threads <= 4096 && schedule.rows_per_pass > 0,
                "the threads or the rows of a pass are out of range");
        return bound.batch;
    }

    Targets checked(const Ids& targets, const std::optional<Floats>& weights, const Floats& losses,
                    std::size_t rows) const {
        require(targets.size() == rows && losses.size() == rows && (!weights || weights->size() == rows),
                "tokens and targets differ in shape");
        for (const Index token : std::span(targets.data(), rows))
            if (token != kIgnored) require_known(token);
        return {targets.data(), weights ? weights->data() : nullptr, losses.data()};
    }

    Matrix checked(const Floats& states, Index rows) const {
        const Matrix m = as_matrix(states);
        require(m.rows == rows && m.columns == backprop.arch.width, "the states have the wrong shape");
        return m;
    }

    Matrix checked_logits(const Floats& logits, Index rows) const {
        const Matrix m = as_matrix(logits);
        require(m.rows == rows && m.columns == backprop.arch.vocab_size, "the logits have the wrong shape");
        return m;
    }

    float* checked(const std::optional<Floats>& gradients) const {
        if (!gradients) return nullptr;
        require(gradients->size() > 0 && Index(gradients->size()) == backprop.weights.size,
                "the gradients have the wrong size");
        return gradients->data();
    }

    const std::string instruction_set;
    std::vector<nb::ndarray<nb::ro>> held;  // so that the parameters' memory outlives us
    Backprop backprop;
    Index adapters = 0;
    bool has_run = false;
    std::shared_ptr<const BoundBatch> kept;  // the batch whose activations are in memory
    std::mutex mutex;
};

class BoundOptimizer {
public:
    // Weight, gradient, mean, square, rate and weight decay.
    using Update = std::tuple<Floats, Floats, Floats, std::optional<Floats>, double, double>;

    BoundOptimizer(const Muon::Coefficients& coefficients, float momentum, std::array<double, 2> betas,
                   double eps, Name instruction_set, Name precision)
        : optimizer(operations_for(instruction_set),
                    {operations_for(instruction_set), coefficients, momentum,
                     float_format_for(instruction_set, precision)},
                    betas[0], betas[1], eps) {
        require(!coefficients.empty(), "Newton-Schulz needs at least one step");
    }

    void step(const std::vector<Update>& given, Index count, int threads) {
        require(count > 0 && threads > 0, "the count of steps and of threads must be at least 1");
        std::vector<Optimizer::Update> updates;
        for (const auto& [weight, gradient, mean, square, rate, weight_decay] : given) {
            const Matrix w = as_matrix(weight);
            const auto alike = [&](const Floats& array) {
                const Matrix m = as_matrix(array);
                require(m.rows == w.rows && m.columns == w.columns,
                        "a gradient or a state differs from its weight in shape");
                return m;
            };
            updates.push_back({w, alike(gradient), alike(mean), std::nullopt, rate, weight_decay});
            if (square) updates.back().square = alike(*square);
        }
        without_gil(mutex, [&] { optimizer.step(updates, count, threads); });
    }

private:
    Optimizer optimizer;
    std::mutex mutex;
};

// Cuts arrays into tasks of about a million numbers at most.
std::vector<Matrix> into_pieces(const std::vector<Floats>& arrays) {
    std::vector<Matrix> pieces;
    for (const Floats& array : arrays) {
        const Matrix m = as_matrix(array);
        const Index rows = ceil_div(1 << 20, m.columns);
        for (Index row = 0; row < m.rows; row += rows)
            pieces.push_back(m[Range{row, smaller(rows, m.rows - row)}]);
    }
    return pieces;
}

// The Euclidean norm of all the arrays, taken as one vector.
double norm(const std::vector<Floats>& arrays, Name set, Index threads) {
    const Operations& ops = operations_for(set);
    const std::vector<Matrix> pieces = into_pieces(arrays);
    std::vector<double> sums(pieces.size());
    ThreadPool::with_torch_threads(threads, [&](ThreadPool& pool) {
        pool.run(std::ssize(pieces), [&](Index i, Index) { sums[i] = ops.sum_of_squares(pieces[i]); });
    });
    return std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0));
}

void scale(const std::vector<Floats>& arrays, float factor, Name set, Index threads) {
    const Operations& ops = operations_for(set);
    const std::vector<Matrix> pieces = into_pieces(arrays);
    ThreadPool::with_torch_threads(threads, [&](ThreadPool& pool) {
        pool.run(std::ssize(pieces), [&](Index i, Index) { ops.scale(pieces[i], factor); });
    });
}

}  // namespace
}  // namespace gptcli::training

// noconvert: a silent copy of an array would take the results with it.
NB_MODULE(_training, m) {
    using namespace gptcli;
    using namespace gptcli::training;
    m.def("instruction_sets", set_names);
    m.def("formats", format_names);
    nb::class_<Schedule>(m, "Schedule")
        .def(nb::init<Index, bool, Index>(), "threads"_a, "replicas"_a, "rows_per_pass"_a);
    nb::class_<BoundBatch>(m, "Batch")
        .def(nb::init<Ids, Ids, std::array<Floats, 2>, float, std::uint64_t, bool>(), "tokens"_a,
             "lengths"_a, "position_tables"_a, "dropout"_a, "seed"_a, "adapter_dropout"_a)
        .def("branch", &BoundBatch::branch, "positions"_a);
    nb::class_<BoundBackprop>(m, "Backprop")
        .def(nb::init<nb::handle, Name, Name, bool>(), "arch"_a, "instruction_set"_a, "precision"_a,
             "checkpointing"_a)
        .def("add", &BoundBackprop::add<Floats>, "name"_a, "values"_a.noconvert(), "trained"_a)
        .def("add", &BoundBackprop::add<Bf16s>, "name"_a, "values"_a.noconvert(), "trained"_a)
        .def("add_packed", &BoundBackprop::add_packed<Floats>, "name"_a, "values"_a.noconvert(), "format"_a,
             "backward"_a, "threads"_a)
        .def("add_packed", &BoundBackprop::add_packed<Bf16s>, "name"_a, "values"_a.noconvert(), "format"_a,
             "backward"_a, "threads"_a)
        .def("keep_in_fp32", &BoundBackprop::keep_in_fp32, "name"_a)
        .def("attend_far_in_bf16", &BoundBackprop::attend_far_in_bf16)
        .def("add_adapter", &BoundBackprop::add_adapter, "layer"_a, "a"_a, "b"_a, "rank"_a, "first"_a,
             "count"_a, "scale"_a, "dropout"_a)
        .def("loss", &BoundBackprop::loss, "batch"_a, "targets"_a, "losses"_a.noconvert(),
             "gradients"_a.noconvert().none(), "scale"_a, "schedule"_a)
        .def("forward", &BoundBackprop::forward, "batch"_a, "states"_a.noconvert(), "keep"_a, "schedule"_a)
        .def("free_buffers", &BoundBackprop::free_buffers, "checkpointing"_a)
        .def("has_kept", &BoundBackprop::has_kept, "batch"_a)
        .def("backward", &BoundBackprop::backward, "batch"_a, "d_states"_a, "gradients"_a.noconvert())
        .def("logits", &BoundBackprop::logits, "states"_a, "result"_a.noconvert(), "threads"_a)
        .def("distil", &BoundBackprop::distil, "states"_a.noconvert(), "targets"_a,
             "teacher_logits"_a.noconvert(), "share"_a, "reverse"_a, "losses"_a.noconvert(), "backward"_a,
             "gradients"_a.noconvert().none(), "threads"_a)
        .def("score", &BoundBackprop::score, "states"_a.noconvert(), "targets"_a, "weights"_a.none(),
             "losses"_a.noconvert(), "backward"_a, "gradients"_a.noconvert().none(), "threads"_a);
    nb::class_<BoundOptimizer>(m, "Optimizer")
        .def(nb::init<const Muon::Coefficients&, float, std::array<double, 2>, double, Name, Name>(),
             "coefficients"_a, "momentum"_a, "betas"_a, "eps"_a, "instruction_set"_a, "precision"_a)
        .def("step", &BoundOptimizer::step, "updates"_a.noconvert(), "count"_a, "threads"_a);
    m.def("norm", norm, "arrays"_a, "instruction_set"_a, "threads"_a);
    m.def("scale", scale, "arrays"_a.noconvert(), "factor"_a, "instruction_set"_a, "threads"_a);
}
