// The boundary with Python. Every shape and index is checked here, so the kernels need not.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <mutex>

#include "backprop.h"
#include "instruction_sets.h"
#include "optimizer.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace gptcli::training {
namespace {

using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using Bf16s = nb::ndarray<const std::int16_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;  // their bits
using Ids = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
constexpr std::int64_t kIgnored = -100;

void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

constexpr const char* kFormatNames[] = {"fp32", "bf16", "int16", "int8"};  // in the order of Format

const InstructionSet& find_set(const std::string& name) {
    for (const InstructionSet& set : instruction_sets())
        if (set.name == name) return set;
    throw std::invalid_argument("this CPU cannot run " + name);
}

const Operations& operations_for(const std::string& set) { return *find_set(set).operations; }

Format format_for(const std::string& set, const std::string& name) {
    for (const Format format : find_set(set).formats)
        if (name == kFormatNames[int(format)]) return format;
    throw std::invalid_argument(set + " has no " + name + " on this CPU");
}

Format float_format_for(const std::string& set, const std::string& name) {
    require(name != "int8", "only frozen matrices can be int8");
    return format_for(set, name);
}

Matrix as_matrix(const Floats& array) {
    require((array.ndim() == 1 || array.ndim() == 2) && array.size() > 0, "expected a vector or a matrix");
    const Index columns = array.shape(array.ndim() - 1);
    return {array.data(), Index(array.size()) / columns, columns, columns};
}

Architecture read_architecture(nb::handle arch) {
    const auto size = [&](const char* name) {
        const Index value = nb::cast<Index>(arch.attr(name));
        require(value > 0 && value < 1 << 24, "a size of the model is out of range");
        return value;
    };
    const auto flag = [&](const char* name) { return nb::cast<bool>(arch.attr(name)); };
    const auto choice = [&](const char* name, const std::vector<std::string>& choices) {
        const auto found = std::ranges::find(choices, nb::cast<std::string>(arch.attr(name)));
        require(found != choices.end(), "the model has a part that the kernels do not know");
        return int(found - choices.begin());
    };
    std::vector<Index> windows;
    for (Index layer = 0; layer < size("layers"); ++layer)
        windows.push_back(nb::cast<std::optional<std::uint32_t>>(arch.attr("window")(layer)).value_or(0));
    require(size("heads") % size("kv_heads") == 0, "the heads do not fit together");
    return {
        .vocab_size = size("vocab_size"),
        .context = size("context"),
        .layers = size("layers"),
        .width = size("width"),
        .heads = size("heads"),
        .kv_heads = size("kv_heads"),
        .head_dim = size("head_dim"),
        .mlp_width = size("mlp_width"),
        .positions = Positions(choice("positions", {"rope", "learned", "sinusoidal"})),
        .mlp = Activation(choice("mlp", {"swiglu", "geglu", "gelu", "relu"})),
        .layer_norm = choice("norm", {"rms", "layer"}) == 1,
        .norm_first = flag("norm_first"),
        .sandwich_norm = flag("sandwich_norm"),
        .qk_norm = flag("qk_norm"),
        .bias = flag("bias"),
        .qkv_bias = flag("bias") || flag("qkv_bias"),
        .tied_head = flag("tied_head"),
        .norm_eps = nb::cast<float>(arch.attr("norm_eps")),
        .embedding_scale = flag("scaled_embedding") ? float(std::sqrt(size("width"))) : 1,
        .windows = windows,
    };
}

struct BoundBatch {
    BoundBatch(Ids tokens, Ids lengths, std::array<Floats, 2> tables, float dropout, std::uint64_t seed,
               bool adapter_dropout, bool adapters)
        : tables(tables),
          batch{{tokens.data(), tokens.data() + tokens.size()},
                {},
                {0},
                {as_matrix(tables[0]), as_matrix(tables[1])},
                dropout,
                seed,
                adapter_dropout,
                adapters} {
        require(tokens.size() > 0, "the batch is empty");
        require(dropout >= 0 && dropout < 1, "dropout must be at least 0 and below 1");
        for (const Index length : std::span(lengths.data(), lengths.size())) {
            require(length > 0 && length <= Index(tokens.size()) - batch.starts.back(),
                    "a length is out of range");
            batch.starts.push_back(batch.starts.back() + length);
            for (Index position = 0; position < length; ++position) batch.positions.push_back(position);
        }
        require(batch.positions.size() == tokens.size(), "the lengths do not add up to the tokens");
    }

    const std::array<Floats, 2> tables;  // held so that their memory outlives us
    Batch batch;
};

class BoundBackprop {
public:
    BoundBackprop(nb::handle arch, const std::string& instruction_set, const std::string& precision,
                  bool checkpointing)
        : instruction_set(instruction_set),
          backprop(read_architecture(arch), operations_for(instruction_set),
                   float_format_for(instruction_set, precision), checkpointing) {}

    template <class Array>
    void add(const std::string& name, Array values, bool trained) {
        require(!trained || std::is_same_v<Array, Floats>, "a trained parameter must be float32");
        unused_weights().add(name, as_parameter(values), trained);
        held.emplace_back(values);
    }

    template <class Array>
    void add_packed(const std::string& name, Array values, const std::string& format, bool backward,
                    Index threads) {
        const Parameter matrix = as_parameter(values);
        const Format narrow = format_for(instruction_set, format);
        ThreadPool::borrow(threads, [&](ThreadPool& pool) {
            unused_weights().add_packed(name, matrix, narrow, backward, pool);
        });
    }

    void keep_in_fp32(const std::string& name) { unused_weights().in_fp32.insert(name); }

    void add_adapter(const std::string& layer, const std::string& a, const std::string& b, Index rank,
                     Index first, Index count, float scale, float dropout) {
        require(first >= 0 && first < 1 << 30 && count < 1 << 30, "an adapter's outputs are out of range");
        require(dropout >= 0 && dropout < 1, "dropout must be at least 0 and below 1");
        const Index site = 2 * backprop.arch.layers + ++adapters;
        unused_weights().adapters[layer].push_back({a, b, rank, {first, count}, scale, dropout, site});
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
        const nb::gil_scoped_release release;
        const std::lock_guard lock(busy);
        return kept.get() == &bound;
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

    Weights& unused_weights() {
        require(!has_run, "parameters must be added before the first pass");
        return backprop.weights;
    }

    template <class Work>
    void run(const Work& work) {
        has_run = true;
        const nb::gil_scoped_release release;
        const std::lock_guard lock(busy);
        work();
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
        for (const Matrix table : bound.batch.position_tables)
            require(table.rows >= time && table.columns == (rope ? arch.head_dim / 2 * 2 : arch.width) &&
                        !(rope && arch.head_dim % 2),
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
    std::mutex busy;
};

class BoundOptimizer {
public:
    // Weight, gradient, mean, square, rate and weight decay.
    using Update = std::tuple<Floats, Floats, Floats, std::optional<Floats>, double, double>;

    BoundOptimizer(const Muon::Coefficients& coefficients, float momentum, std::array<double, 2> betas,
                   double eps, const std::string& instruction_set, const std::string& precision)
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
        const nb::gil_scoped_release release;
        const std::lock_guard lock(busy);
        optimizer.step(updates, count, threads);
    }

private:
    Optimizer optimizer;
    std::mutex busy;
};

std::vector<Matrix> as_matrices(const std::vector<Floats>& arrays) {
    std::vector<Matrix> matrices;
    for (const Floats& array : arrays) matrices.push_back(as_matrix(array));
    return matrices;
}

}  // namespace
}  // namespace gptcli::training

// noconvert: a silent copy of an array would take the results with it.
NB_MODULE(_training, m) {
    using namespace gptcli::training;
    using gptcli::Index;
    using Name = const std::string&;
    m.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const auto& set : instruction_sets()) names.push_back(set.name);
        return names;
    });
    m.def("formats", [](Name instruction_set) {
        std::vector<std::string> names;
        for (const Format format : find_set(instruction_set).formats)
            names.push_back(kFormatNames[int(format)]);
        return names;
    });
    nb::class_<Schedule>(m, "Schedule")
        .def(nb::init<Index, bool, Index>(), "threads"_a, "replicas"_a, "rows_per_pass"_a);
    nb::class_<BoundBatch>(m, "Batch")
        .def(nb::init<Ids, Ids, std::array<Floats, 2>, float, std::uint64_t, bool, bool>(), "tokens"_a,
             "lengths"_a, "position_tables"_a, "dropout"_a, "seed"_a, "adapter_dropout"_a, "adapters"_a);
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
        .def("add_adapter", &BoundBackprop::add_adapter, "layer"_a, "a"_a, "b"_a, "rank"_a, "first"_a,
             "count"_a, "scale"_a, "dropout"_a)
        .def("loss", &BoundBackprop::loss, "batch"_a, "targets"_a, "losses"_a.noconvert(),
             "gradients"_a.noconvert().none(), "scale"_a, "schedule"_a)
        .def("forward", &BoundBackprop::forward, "batch"_a, "states"_a.noconvert(), "keep"_a, "schedule"_a)
        .def("free_buffers", &BoundBackprop::free_buffers, "checkpointing"_a)
        .def("has_kept", &BoundBackprop::has_kept, "batch"_a)
        .def("backward", &BoundBackprop::backward, "batch"_a, "d_states"_a, "gradients"_a.noconvert())
        .def("score", &BoundBackprop::score, "states"_a.noconvert(), "targets"_a, "weights"_a.none(),
             "losses"_a.noconvert(), "backward"_a, "gradients"_a.noconvert().none(), "threads"_a);
    nb::class_<BoundOptimizer>(m, "Optimizer")
        .def(nb::init<const Muon::Coefficients&, float, std::array<double, 2>, double, Name, Name>(),
             "coefficients"_a, "momentum"_a, "betas"_a, "eps"_a, "instruction_set"_a, "precision"_a)
        .def("step", &BoundOptimizer::step, "updates"_a.noconvert(), "count"_a, "threads"_a);
    m.def(
        "norm",
        [](const std::vector<Floats>& arrays, Name set, Index threads) {
            return norm(operations_for(set), as_matrices(arrays), threads);
        },
        "arrays"_a, "instruction_set"_a, "threads"_a);
    m.def(
        "scale",
        [](const std::vector<Floats>& arrays, float factor, Name set, Index threads) {
            scale(operations_for(set), as_matrices(arrays), factor, threads);
        },
        "arrays"_a.noconvert(), "factor"_a, "instruction_set"_a, "threads"_a);
}
