// A model's parameters, by the names torch gives them, and their packed copies.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "../require.h"
#include "../thread_pool.h"
#include "memory.h"
#include "operations.h"

namespace gptcli::training {

struct Parameter {
    Matrix values;                        // torch's memory; a vector is one row
    const std::uint16_t* bf16 = nullptr;  // a frozen matrix may be this, in place of `values.data`
    Index offset = -1;                    // of its gradient, where all gradients lie end to end
    Packed forward = {}, backward = {};   // for the matrix of a product: its transpose, and itself
    bool used = false;

    bool is_trained() const { return offset >= 0; }

    void read(const Operations& ops, Matrix to, Index row, Index column = 0) const {
        if (bf16) ops.widen(to, bf16 + row * values.stride + column, values.stride);
        else ops.copy(to, values.part(row, column, to.rows, to.columns));
    }
};

// LoRA: some outputs of a linear layer get `scale` x Aᵀ Bᵀ added to them.
struct AdapterSpec {
    std::string a, b;  // the parameters' names
    Index rank;
    Range outputs;
    float scale, dropout;
    Index dropout_site;  // gives it a mask of its own
};

// All the adapters of a layer as one: their A one above the other, and their scaled B along a diagonal.
struct JointAdapter {
    struct Member {
        const Parameter *a, *b;
        Range ranks, outputs;
        float scale;
    };

    std::vector<Member> members;
    Parameter a, b;

    void gather(const Operations& ops) const {
        for (const Member& member : members) {
            const Matrix own_b = b.values[member.outputs].band(member.ranks);
            ops.copy(a.values[member.ranks], member.a->values);
            ops.mix(own_b, member.scale, member.b->values, 0, member.b->values);
        }
    }
};

class Weights {
public:
    Weights(const Operations& ops, Format format) : ops(ops), format(format) {}

    // Adds a parameter, whose memory the caller keeps alive.
    void add(const std::string& name, Parameter parameter, bool trained) {
        if (trained) parameter.offset = size;
        require(by_name.emplace(name, parameter).second, name + " repeats");
        if (trained) size += parameter.values.rows * parameter.values.columns;
    }

    // A frozen matrix is packed once, here, and its own memory is never read again.
    void add_packed(const std::string& name, Parameter matrix, Format narrow, bool backward,
                    ThreadPool& pool) {
        allocate(matrix, narrow, narrow, backward);
        pack({&matrix}, backward, pool);
        matrix.values.data = nullptr, matrix.bf16 = nullptr;
        add(name, matrix, false);
    }

    bool has(const std::string& name) const { return by_name.contains(name); }

    Format format_of(const std::string& name) const { return in_fp32.contains(name) ? Format::fp32 : format; }

    // Finds a parameter whose numbers the caller will read as floats.
    Parameter& find(const std::string& name, Index rows, Index columns) {
        Parameter& found = find_any(name, rows, columns);
        require(found.values.data, name + " must be float32");
        return found;
    }

    // Finds an embedding table, whose rows the caller will `read`.
    Parameter& find_table(const std::string& name, Index rows, Index columns) {
        Parameter& found = find_any(name, rows, columns);
        return found.bf16 ? found : find(name, rows, columns);
    }

    // Finds the matrix of a product, and makes room for its packed copies.
    Parameter& find_packed(const std::string& name, Index outputs, Index inputs) {
        Parameter& weight = find_any(name, outputs, inputs);
        if (!weight.forward.data) {
            allocate(weight, format_of(name), format_of(name), true);
            repacked.push_back(&weight);
        }
        require(size == 0 || weight.backward.data, name + " has no backward pass");
        return weight;
    }

    // Joins a layer's adapters, to be fused with the products of its matrix. Null where they cannot be, as
    // with dropout, which gives each an input of its own.
    const JointAdapter* find_joint_adapter(const std::string& layer, const Parameter& matrix) {
        if (joints.contains(layer)) return &joints[layer];
        const Index outputs = matrix.values.rows, inputs = matrix.values.columns;
        JointAdapter joint;
        Index rank = 0;
        for (const AdapterSpec& spec : adapters[layer]) {
            const Parameter& a = find_any(spec.a, spec.rank, inputs);
            const Parameter& b = find_any(spec.b, spec.outputs.count, spec.rank);
            if (spec.dropout > 0 || !a.is_trained() || !b.is_trained()) return nullptr;
            joint.members.push_back({&a, &b, {rank, spec.rank}, spec.outputs, spec.scale});
            rank += spec.rank;
        }
        if (rank == 0 || rank > LowRank::kMostRank) return nullptr;
        joint.a.values = memory.matrix(rank, inputs);
        joint.b.values = {memory.floats(outputs * rank), outputs, rank, rank};
        allocate(joint.a, matrix.forward.format, unscaled(format), true);
        allocate(joint.b, unscaled(format), matrix.forward.format, true);
        JointAdapter& placed = joints[layer] = std::move(joint);
        repacked.insert(repacked.end(), {&placed.a, &placed.b});
        return &placed;
    }

    // A parameter that no layer asked for would silently drop out of the model.
    void require_all_used() const {
        for (const auto& [name, parameter] : by_name)
            require(parameter.used, name + " is not part of this architecture");
    }

    void pack(const std::vector<Parameter*>& matrices, bool backward, ThreadPool& pool) const {
        std::vector<Piece> pieces;
        for (const Parameter* matrix : matrices) {
            cut(pieces, *matrix, kGroup, true);
            if (backward) cut(pieces, *matrix, group_of(matrix->backward.format), false);
        }
        pool.run(std::ssize(pieces), [&](Index i, Index) { pack(pieces[i]); });
    }

    // Brings the packed copies up to date with the trained weights.
    void repack(bool backward, ThreadPool& pool) const {
        std::vector<const JointAdapter*> all;
        for (const auto& [layer, joint] : joints) all.push_back(&joint);
        if (!all.empty()) pool.run(std::ssize(all), [&](Index i, Index) { all[i]->gather(ops); });
        pack(repacked, backward, pool);
    }

    const Operations& ops;
    const Format format;  // of all products but those with frozen matrices
    Index size = 0;       // of all gradients
    bool attends_far_in_bf16 = false;  // in int16, whose attention is otherwise in fp32
    std::map<std::string, std::vector<AdapterSpec>> adapters;  // by the name of their layer
    std::set<std::string> in_fp32;  // matrices that are not rounded, and nor is any attention that they feed

private:
    Parameter& find_any(const std::string& name, Index rows, Index columns) {
        const auto found = by_name.find(name);
        require(found != by_name.end() && found->second.values.rows == rows &&
                    found->second.values.columns == columns,
                name + " is missing or has the wrong shape");
        found->second.used = true;
        return found->second;
    }

    void allocate(Parameter& matrix, Format forward_format, Format backward_format, bool backward) {
        matrix.forward = {nullptr, matrix.values.columns, matrix.values.rows, forward_format};
        matrix.backward = {nullptr, matrix.values.rows, matrix.values.columns, backward_format};
        matrix.forward.data = memory.floats(matrix.forward.words());
        if (backward) matrix.backward.data = memory.floats(matrix.backward.words());
    }

    // A part of one packed copy. It is made of whole groups, and its floats fit in the cache.
    struct Piece {
        const Parameter* matrix;
        Range rows, columns;
        bool is_forward;
    };

    static void cut(std::vector<Piece>& pieces, const Parameter& matrix, Index height, bool is_forward) {
        const Index rows = matrix.values.rows, columns = matrix.values.columns;
        const Index width = kGroup * kLongGroup / height;
        for (Index row = 0; row < rows; row += height)
            for (Index column = 0; column < columns; column += width)
                pieces.push_back({&matrix, {row, smaller(height, rows - row)},
                                  {column, smaller(width, columns - column)}, is_forward});
    }

    void pack(const Piece& piece) const {
        const auto& [matrix, rows, columns, is_forward] = piece;
        const Matrix floats =
            matrix->bf16 ? Matrix{thread_scratch(), rows.count, columns.count, padded_stride(columns.count)}
                         : matrix->values[rows].band(columns);
        if (matrix->bf16) matrix->read(ops, floats, rows.first, columns.first);
        if (is_forward) ops.pack(matrix->forward, columns.first, rows.first, floats, true);
        else ops.pack(matrix->backward, rows.first, columns.first, floats, false);
    }

    std::map<std::string, Parameter> by_name;
    std::map<std::string, JointAdapter> joints;  // by the name of their layer
    std::vector<Parameter*> repacked;            // the matrices to pack anew at each step
    Memory memory;
};

}  // namespace gptcli::training
