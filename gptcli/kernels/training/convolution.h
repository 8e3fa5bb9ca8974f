// A short causal convolution of each column by itself, forward and backward.
#pragma once

#include "workspace.h"

namespace gptcli::training {

// The calls take matrices with all the rows of a pass, and work on some `columns`, on one thread.
class Convolution {
public:
    Convolution(Workspace& work, const std::string& name, Index channels, Gate activation)
        : work(work), taps(work.weights.find(name, work.arch.conv_size, channels)), activation(activation) {}

    // Calls visit(columns) for pieces so narrow that the rows which the taps reach stay in the first cache.
    template <class Work>
    void by_columns(const Work& visit) const {
        const Index channels = taps.values.columns;
        work.in_pieces(channels, smaller(1024, work.share_of(channels)), visit);
    }

    void forward(Matrix y, Matrix x, Range columns, const Pass& pass) const {
        work.ops.convolve(y.band(columns), x.band(columns), filter(columns, pass));
    }

    // Replaces x with its gradient, and spoils d_y.
    void backward(Matrix x, Matrix d_y, Range columns, const Pass& pass) const {
        const Matrix d_taps = taps.is_trained() ? work.gradient(taps).band(columns) : Matrix{};
        work.ops.convolve_backward(x.band(columns), d_y.band(columns), d_taps, filter(columns, pass));
    }

private:
    Filter filter(Range columns, const Pass& pass) const {
        return {taps.values.band(columns), pass.gaps(), activation};
    }

    Workspace& work;
    const Parameter& taps;
    const Gate activation;
};

}  // namespace gptcli::training
