import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experts.kernels.jobs import FLOAT_TYPES, QUANTISED_TYPES, Activation
from experts.kernels.operations import Gate, Matrices, Product, Supplier
from tests.experts.arrays import Array, launcher, random_weights, run

seeds, thread_counts = st.integers(0, 2**32), st.integers(1, 5)


def block_values(type_name):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][0]


def as_rounded(inputs, type_name):
    """The inputs as a product with this type sees them: 8 bits, with a scale for each block."""
    if type_name in FLOAT_TYPES:
        return inputs.astype(np.float64)
    blocks = inputs.reshape(-1, block_values(type_name))
    largest = np.abs(blocks).max(axis=1, keepdims=True)
    inverse = np.divide(np.float32(127), largest, out=np.zeros_like(largest), where=largest > 0)
    return (np.rint(blocks * inverse) * largest.astype(np.float64) / 127).reshape(inputs.shape)


def random_inputs(rng, *shape):
    inputs = rng.standard_normal(shape, np.float32)
    rows = inputs.reshape(-1, shape[-1])
    rows[rng.random(len(rows)) < 0.1] = 0
    # Equal values all round to 127, which is what could overflow a narrow sum.
    rows[rng.random(len(rows)) < 0.1] = rng.choice([-3, 3])
    return inputs


def compute(target, threads, shape, matrices, inputs, **rest):
    out, source = Array(np.full(shape, np.nan, np.float32)), Array(inputs)
    run(launcher(target, threads).steps(Product(matrices, source, out.data, **rest)), threads)
    return out.values


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max() + 1e-30)


@pytest.mark.parametrize("type_name", QUANTISED_TYPES + FLOAT_TYPES)
@settings(max_examples=20)
@given(seeds, st.integers(1, 100), st.integers(1, 19), st.integers(1, 17) | st.integers(190, 400), thread_counts)
def test_a_dense_product_matches_numpy_and_ignores_its_batch(target, type_name, seed, rows, blocks, tokens, threads):
    rng = np.random.default_rng(seed)
    columns = 256 * (blocks % 3 + 1) if block_values(type_name) == 256 else 32 * blocks
    weights, values = random_weights(rng, type_name, rows, columns)
    inputs = random_inputs(rng, tokens, columns)
    together = compute(target, threads, (tokens, rows), Matrices(weights, rows), inputs)
    # Rounding errors grow with the terms of a sum, however much those cancel.
    bound = 1e-6 * np.abs(inputs).sum(axis=1, keepdims=True) * np.abs(values).max() + 1e-30
    assert (np.abs(together - as_rounded(inputs, type_name) @ values.T) <= bound).all()
    token = rng.integers(tokens)
    alone = compute(target, 1, (1, rows), Matrices(weights, rows), inputs[token : token + 1])
    assert np.array_equal(alone[0], together[token])


def swish(gate, up, alpha=1.0, limit=np.inf, up_shift=0.0):
    gate = np.minimum(gate, limit)
    return gate * (1 + np.tanh(alpha * gate / 2)) / 2 * (np.clip(up, -limit, limit) + up_shift)


GATES = [
    ((Activation.SWISH,), swish),
    ((Activation.SWISH, 1.702, 7.0, 1.0), lambda gate, up: swish(gate, up, 1.702, 7.0, 1.0)),
    ((Activation.GELU,), lambda g, up: g / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))) * up),
    ((Activation.RELU,), lambda gate, up: np.maximum(gate, 0) * up),
]


@st.composite
def routings(draw):
    rng = np.random.default_rng(draw(seeds))
    experts, tokens = draw(st.integers(1, 9)), draw(st.integers(1, 17) | st.just(300))
    ids = np.argsort(rng.random((tokens, experts)), axis=1).astype(np.int32)[:, : draw(st.integers(1, experts))]
    ids[rng.random(ids.shape) < draw(st.sampled_from([0, 0.3, 1]))] = -1
    return rng, experts, ids


def through_experts(values, bias, inputs, ids):
    by_expert = np.einsum("erc,tsc->tser", values, inputs, optimize=True) + bias
    return np.take_along_axis(by_expert, ids[:, :, None, None], axis=2)[:, :, 0] * (ids >= 0)[:, :, None]


@settings(max_examples=40)
@given(routings(), st.sampled_from(GATES), st.sampled_from(["Q4_K", "Q8_0"]), st.booleans(), thread_counts)
def test_gate_and_up_match_numpy(target, routing, gate, type_name, biased, threads):
    (rng, experts, ids), (form, formula), rows = routing, gate, 96
    weights, values = random_weights(rng, type_name, experts, 2 * rows, 256)
    bias = Array(rng.standard_normal((experts, 2 * rows), np.float32))
    inputs, gates = random_inputs(rng, len(ids), 1, 256), Matrices(weights, rows, bias if biased else None)
    ups, shape = gates._replace(first_row=rows), (*ids.shape, rows)
    out = compute(target, threads, shape, ups, inputs, ids=Array(ids), gate=Gate(gates, *form))
    both = through_experts(values, bias.values * biased, as_rounded(inputs, type_name), ids)
    assert_close(out, formula(both[..., :rows], both[..., rows:]))


@settings(max_examples=40)
@given(routings(), st.sampled_from(["Q6_K", "Q8_0"]), st.sampled_from([7, 64, 531]), thread_counts)
def test_a_mix_matches_numpy_counts_use_and_ignores_its_batch(target, routing, type_name, rows, threads):
    rng, experts, ids = routing
    weights, values = random_weights(rng, type_name, experts, rows, 256)
    inputs, shares = random_inputs(rng, *ids.shape, 256), rng.random((*ids.shape, 1), np.float32)
    use = np.zeros(experts, np.int64)

    def mix(part, threads, **rest):
        rest |= {"ids": Array(ids[part]), "shares": Array(shares[part])}
        return compute(target, threads, (len(ids[part]), rows), Matrices(weights, rows), inputs[part], **rest)

    together = mix(slice(None), threads, supplier=Supplier(use=use.ctypes.data))
    assert_close(together, (through_experts(values, 0, as_rounded(inputs, type_name), ids) * shares).sum(axis=1))
    assert use.tolist() == np.bincount(ids[ids >= 0], minlength=experts).tolist()
    assert np.array_equal(mix(slice(-1, None), 1)[0], together[-1])
