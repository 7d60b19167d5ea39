"""Weights and caches in a kernel's own format."""

import io
import json

import pytest
import torch

import hal
import ops
from hal import cli
from ops.indexer.logits import indexer_cache_write_reference, indexer_logits_reference
from tests.support.helpers import reasons, sample

OP = "gemm_bf16_fp32"


def product(a, b):
    return a.float() @ b.float().T


@pytest.fixture
def served():
    """A plain kernel that leads up to 8 rows, one for reversed rows beyond that, and one for bytes up to 4."""
    backend, calls = hal.Backend("test", {"cpu"}), []
    flipped = backend.weight_format("flipped", pack=lambda b: b.flip(0), unpack=lambda b: b.data.flip(0))
    as_bytes = backend.weight_format(
        "bytes",
        pack=lambda b: b.flatten().view(torch.uint8).clone(),
        unpack=lambda b: b.data.view(b.dtype).view(b.shape),
    )

    @backend.kernel(OP, "plain", priority=lambda _, a, b, lossy: 150 if len(a) <= 8 else 10)
    def plain(lib, a, b, lossy):
        calls.append("plain")
        return product(a, b)

    @backend.kernel(OP, "flipped", formats={"b": flipped})
    def over_flipped(lib, a, b, lossy):
        calls.append("flipped")
        return product(a, b.data).flip(1)

    @backend.kernel(
        OP,
        "bytes",
        formats={"b": as_bytes},
        priority=200,
        accepts=lambda _, a, b, lossy: None if len(a) <= 4 else "few rows",
    )
    def over_bytes(lib, a, b, lossy):
        calls.append("bytes")
        return product(a, b.unpack())

    hal.register(backend)
    hal.prepare([OP], "cpu")
    calls.clear()
    return calls


A, B = torch.arange(16.0).view(2, 8).bfloat16(), torch.arange(24.0).view(3, 8).bfloat16()


@pytest.mark.parametrize(
    ("rows", "chosen"), [(1, "test.bytes"), (8, None), ([64], "test.flipped"), ((1, 64), "test.flipped")]
)
def test_the_format_is_that_of_the_best_kernel_for_the_rows_named(served, rows, chosen):
    (b,) = hal.pack(OP, rows, A[:0], B).values()
    assert b is B if chosen is None else (b.format, b.shape, b.dtype) == (chosen, B.shape, B.dtype)


def test_a_kernel_gets_only_its_own_format_and_the_reference_reads_any(served):
    weights = {"plain": B, "bytes": hal.pack(OP, 1, A, B)["b"], "flipped": hal.pack(OP, 64, A, B)["b"]}
    for name in [*weights] * 3:
        assert torch.equal(ops.gemm_bf16_fp32(A, weights[name]), product(A, B))
    assert served == [*weights] * 3
    many = A.repeat(3, 1)
    why = hal.explain(OP, many, weights["bytes"])
    assert why.chosen == "reference" and reasons(why)["test.plain"] == "needs b plain, not as test.bytes"
    assert reasons(why)["test.flipped"] == "needs b packed as test.flipped by hal.pack"
    assert torch.equal(ops.gemm_bf16_fp32(many, weights["bytes"]), product(many, B))
    with hal.policy(force={OP: "test.plain"}), pytest.raises(hal.NoKernel, match="needs b plain"):
        ops.gemm_bf16_fp32(A, weights["flipped"])


def test_a_warm_call_with_packed_weights_does_not_select_again(served, monkeypatch):
    packed, out = hal.pack(OP, 64, A, B), torch.zeros(2, 3)
    for _ in range(2):
        assert torch.equal(ops.gemm_bf16_fp32(A, **packed), ops.gemm_bf16_fp32(A, **packed, out=out))
        monkeypatch.setattr("hal.selection.ranking.rank", None)


def test_plans_tell_formats_apart_and_their_times_decide_the_packing(served, tmp_path, capsys):
    path = tmp_path / "plan.json"
    assert cli.main(["tune", OP, "M=64", "N=3", "K=8", "--output", str(path)]) == 0
    plan = json.loads(path.read_text())
    assert [(entry["bucket"].get("b.format"), set(entry["times_us"])) for entry in plan["entries"]] == [
        (None, {"test.plain", "reference"}),
        ("test.flipped", {"test.flipped", "reference"}),
    ]
    for entry, kernel, time in zip(plan["entries"], ("test.plain", "test.flipped"), (1.0, 2.0), strict=True):
        entry.update(winner=kernel, times_us={kernel: time})
    path.write_text(json.dumps(plan))
    hal.load_plan(path)
    assert hal.pack(OP, 64, A, B)["b"] is B
    for command in (
        ["verify", "--op", OP, "--require", "test.bytes"],
        ["bench", OP, "N=3", "K=8", "b.format=test.bytes"],
    ):
        assert cli.main(command) == 0


def test_compiled_and_exported_code_keep_the_format(served):
    class Layer(torch.nn.Module):
        def forward(self, a, b):
            return ops.gemm_bf16_fp32(a, b)

    torch.compiler.reset()
    compiled = torch.compile(Layer(), backend="aot_eager", fullgraph=True, dynamic=True)
    flipped, as_bytes = (hal.pack(OP, rows, A, B)["b"] for rows in (64, 1))
    exported = torch.export.export(Layer(), (A, flipped)).module()
    for function, b in [(compiled, flipped), (compiled, B), (compiled, as_bytes), (exported, flipped)]:
        assert torch.equal(function(A, b), product(A, B))
    assert served == ["flipped", "plain", "bytes", "flipped"]


def test_the_format_travels_through_a_file_and_to_another_device(served):
    file = io.BytesIO()
    torch.save(hal.pack(OP, 64, A, B), file)
    file.seek(0)
    b = torch.load(file)["b"]
    assert torch.equal(b.unpack(), B) and (b.to("meta").format, b.to("meta").device.type) == ("test.flipped", "meta")


def test_packing_allocates_no_more_than_the_weights(served):
    b = torch.ones(512, 1024, dtype=torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        packed = hal.pack(OP, [64, 4096], b[:1], b)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert packed["b"].format == "test.flipped" and b.nbytes <= allocated < 1.01 * b.nbytes


def test_a_format_that_loses_values_fails_the_probe():
    backend = hal.Backend("test", {"cpu"})
    rounded = backend.weight_format("rounded", pack=torch.round, unpack=lambda b: b.data)
    backend.kernel(OP, "rounded", formats={"b": rounded})(lambda lib, a, b, lossy: product(a, b.data))
    hal.register(backend)
    assert hal.pack(OP, 1, A, B)["b"] is B
    assert "does not give b back" in reasons(hal.explain(OP, A, B))["test.rounded"]


def test_bad_packing_is_named(served):
    packed = hal.pack(OP, 64, A, B)["b"]
    for action, message in [
        (lambda: hal.pack(OP, 0, A, B), "rows: expected an int from 1"),
        (lambda: hal.pack(OP, [], A, B), "at least one row count"),
        (lambda: hal.pack(OP, 1, A, packed), "packed already"),
        (lambda: hal.pack("swiglu", 1, A), "no weights to pack"),
        (lambda: ops.gemm_bf16_fp32(packed, B), "a: expected a tensor, got PackedWeight"),
        (lambda: ops.gemm_bf16_fp32(A[:, :4], packed), r"b: expected shape \[N=3, K=4\]"),
        (
            lambda: hal.PackedWeight(B, "gone.format", B.shape, B.dtype).unpack(),
            "no backend here has the weight format",
        ),
    ]:
        with pytest.raises(hal.ArgumentError, match=message):
            action()


def test_a_format_is_passed_over_for_values_that_it_cannot_hold(served):
    backend = hal.Backend("other", {"cpu"}, priority=300)
    same = backend.weight_format("small", pack=torch.clone, unpack=lambda b: b.data, holds=lambda b: b.max() < 30)
    backend.kernel(OP, "small", formats={"b": same})(lambda lib, a, b, lossy: product(a, b.data))
    hal.register(backend)
    assert [hal.pack(OP, 64, A, b)["b"].format for b in (B, 2 * B)] == ["other.small", "test.flipped"]


def reversed_pages(cache):
    return cache.flatten(1).flip(1).view(cache.shape)


@pytest.fixture
def indexer():
    """A reader and a writer of pages in reverse, the calls that each served, and a cache in that format."""
    backend, calls = hal.Backend("test", {"cpu"}), []
    reverse = backend.weight_format("reverse", pack=reversed_pages, unpack=lambda cache: reversed_pages(cache.data))

    @backend.kernel("indexer_logits", "reader", formats={"k_cache": reverse})
    def reader(lib, q, weights, k_cache, *rest, **options):
        calls.append("reader")
        return indexer_logits_reference(q, weights, reversed_pages(k_cache.data), *rest, **options)

    @backend.kernel("indexer_cache_write", "writer", formats={"k_cache": reverse}, strided={"k_cache"})
    def writer(lib, keys, scales, k_cache, slots):
        calls.append("writer")
        plain = reversed_pages(k_cache.data)
        indexer_cache_write_reference(keys, scales, plain, slots)
        k_cache.data.numpy()[:] = reversed_pages(plain).numpy()  # Behind torch's back, as a kernel writes.

    hal.register(backend)
    hal.prepare(["indexer_logits", "indexer_cache_write"], "cpu")
    calls.clear()
    return calls


def indexer_calls():
    read = sample("indexer_logits", M=2, heads=2, D=8, page_size=4, tokens=8)
    keys, scales, *_ = sample("indexer_cache_write", M=2, D=8, page_size=4).tensors.values()
    return read.tensors, (keys, scales), torch.tensor([5, 14])


@pytest.mark.parametrize("writer", ["test.writer", "reference", "compiled"])
def test_a_cache_keeps_its_format_from_the_writer_to_the_reader(indexer, writer):
    read, rows, slots = indexer_calls()
    (cache,) = hal.pack("indexer_logits", 2, **read).values()
    before, version, write = ops.indexer_logits(**read), cache.data._version, ops.indexer_cache_write
    if writer == "compiled":
        write = torch.compile(lambda *args: ops.indexer_cache_write(*args), backend="aot_eager", fullgraph=True)
    with hal.policy(force={"indexer_cache_write": writer.replace("compiled", "test.writer")}):
        write(*rows, cache, slots)
    ops.indexer_cache_write(*rows, read["k_cache"], slots)
    assert torch.equal(cache.unpack(), read["k_cache"]) and cache.data._version > version
    after = ops.indexer_logits(**read | {"k_cache": cache})
    assert torch.equal(after, ops.indexer_logits(**read)) and not torch.equal(after, before)
    assert indexer == ["writer"] * (writer != "reference") + ["reader"]


def test_a_cache_stays_plain_where_only_the_reference_could_write_the_format(indexer):
    read, *_ = indexer_calls()
    with hal.policy(disable={"test.writer"}):
        assert hal.pack("indexer_logits", 2, **read)["k_cache"] is read["k_cache"]


def test_a_packed_cache_is_checked_by_its_own_strides_and_values(indexer):
    read, rows, slots = indexer_calls()
    (cache,) = hal.pack("indexer_logits", 2, **read).values()
    with pytest.raises(hal.ArgumentError, match="each page in one piece"):
        ops.indexer_cache_write(*rows, cache.holding(cache.data.mT.contiguous().mT), slots)
    with pytest.raises(hal.ArgumentError, match="keeps the cache's shape and dtype"):
        ops.indexer_cache_write(*rows, cache.holding(cache.data[1:]), slots)
    ops.indexer_cache_write(rows[0], -rows[1], cache, slots)
    with hal.policy(check_values=True), pytest.raises(hal.ArgumentError, match="no negative scale"):
        ops.indexer_logits(**read | {"k_cache": cache})


def test_a_writer_that_ignores_the_format_fails_the_probe():
    backend = hal.Backend("test", {"cpu"})
    reverse = backend.weight_format("reverse", pack=reversed_pages, unpack=lambda cache: reversed_pages(cache.data))
    backend.kernel("indexer_cache_write", "plain", formats={"k_cache": reverse})(
        lambda lib, keys, scales, cache, slots: indexer_cache_write_reference(keys, scales, cache.data, slots)
    )
    hal.register(backend)
    found = reasons(sample("indexer_cache_write").pass_to(hal.explain, "indexer_cache_write"))
    assert "gave a wrong answer" in found["test.plain"]
