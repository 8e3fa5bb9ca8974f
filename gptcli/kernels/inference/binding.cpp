// The Python module gptcli.kernels._inference. engines/native_engine.py is its one user.
#include "../binding.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>

#include "dispatch.h"
#include "model.h"
#include "quantile.h"

using namespace gptcli;

namespace {

using Arrays = std::map<std::string, Array<nb::ro>>;
using Rows = Array<const float, nb::ndim<2>>;
using Result = Array<float, nb::ndim<2>>;
using FeedTuples = std::vector<std::tuple<Index, Index, std::vector<Index>, Index>>;
using StatePairs = std::vector<std::tuple<Index, Index>>;  // for each feed of a recurrent model

template <typename Number, typename... Traits>
std::span<Number> flat(const nb::ndarray<Number, Traits...>& array) {
    return {array.data(), array.size()};
}

Tensors describe(const Arrays& arrays) {
    Tensors tensors;
    for (const auto& [name, array] : arrays) {
        const bool known = array.dtype().code == std::uint8_t(nb::dlpack::dtype_code::Float) ||
                           array.dtype() == nb::dtype<std::uint8_t>() ||
                           (array.dtype() == nb::dtype<Half>() && name.find("float16.") != name.npos) ||
                           (array.dtype() == nb::dtype<std::int16_t>() && name.ends_with(".shorts"));
        const std::vector<Index> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
        tensors[name] = {array.data(), known ? array.itemsize() : 0, shape};
    }
    return tensors;
}

Names kernel_names() {
    Names names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
}

// Models that take turns share their threads, or the idle ones would spin on the cores of the busy ones.
struct Workers {
    explicit Workers(Index threads) : pool(threads) {}

    ThreadPool pool;
    std::mutex mutex;
};

struct BoundFuture {
    BoundFuture(Index width, Index count, Arrays named)
        : arrays(std::move(named)), weights(width, count, describe(arrays)) {}

    Arrays arrays;
    FutureWeights weights;
};

struct BoundModel {
    BoundModel(nb::handle arch, float rope_amplitude, Arrays weights, Name kernels, Index threads,
               const BoundModel* beside)
        : arrays(std::move(weights)),
          workers(beside ? beside->workers : std::make_shared<Workers>(threads)),
          model(read_architecture(arch, rope_amplitude), describe(arrays),
                *usable_kernels()[index_of(kernels, kernel_names())], workers->pool) {}

    Cache new_cache(Index slots, Index capacity, Index states) const {
        return model.new_cache(slots, capacity, states);
    }

    template <auto Method>
    void feed(Cache& cache, FeedTuples tuples, const StatePairs& states, const Result& out) {
        std::vector<Feed> feeds;
        for (auto& [slot, start, tokens, outputs] : tuples)
            feeds.push_back({slot, start, std::move(tokens), outputs});
        for (std::size_t i = 0; i < std::min(feeds.size(), states.size()); i++)
            std::tie(feeds[i].before, feeds[i].after) = states[i];
        without_gil(workers->mutex, [&] { (model.*Method)(cache, feeds, flat(out)); });
    }

    void logits(const Rows& hidden, const Result& out, const std::vector<Index>& tiles) {
        without_gil(workers->mutex, [&] { model.logits(flat(hidden), flat(out), tiles); });
    }

    void future(const BoundFuture& bound, Index head, const Rows& states, const std::vector<Index>& tokens,
                const Result& out) {
        without_gil(workers->mutex,
                    [&] { model.future(bound.weights, head, flat(states), tokens, flat(out)); });
    }

    Arrays arrays;  // keeps the weights' memory alive
    std::shared_ptr<Workers> workers;
    Model model;
};

}  // namespace

NB_MODULE(_inference, module) {
    nb::set_leak_warnings(false);  // a model that lives until the process ends is no leak

    module.def("usable_kernels", kernel_names);
    module.def("softmax_quantile", [](const Array<const float, nb::ndim<1>>& logits, double low, double high) {
        static const Kernels& kernels = *usable_kernels()[0];
        return softmax_quantile(kernels, flat(logits), low, high);
    });

    nb::class_<Cache>(module, "Cache")
        .def_ro("slots", &Cache::slots)
        .def_ro("capacity", &Cache::capacity)
        .def_prop_ro("pages_in_use", &Cache::pages_in_use)
        .def("copy", &Cache::copy, "source"_a, "target"_a, "length"_a, "start"_a = 0);

    nb::class_<BoundFuture>(module, "Future").def(nb::init<Index, Index, Arrays>());

    nb::class_<BoundModel>(module, "Model")
        .def(nb::init<nb::handle, float, Arrays, Name, Index, const BoundModel*>(), "arch"_a,
             "rope_amplitude"_a, "weights"_a, "kernels"_a, "threads"_a, "beside"_a.none() = nb::none())
        .def("new_cache", &BoundModel::new_cache)
        .def("forward", &BoundModel::feed<&Model::forward>, "cache"_a, "feeds"_a, "states"_a,
             "out"_a.noconvert())
        .def("hidden", &BoundModel::feed<&Model::hidden>, "cache"_a, "feeds"_a, "states"_a,
             "out"_a.noconvert())
        .def("logits", &BoundModel::logits, "hidden"_a, "out"_a.noconvert(), "tiles"_a = std::vector<Index>())
        .def("future", &BoundModel::future, "heads"_a, "head"_a, "states"_a, "tokens"_a, "out"_a.noconvert());
}
