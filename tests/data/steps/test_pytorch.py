"""Right and wrong training in PyTorch, on 3 ranks. No test asserts that the ranks agree."""

import copy
import io
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

dist.init_process_group("gloo")
RANK = dist.get_rank()
SIZE = dist.get_world_size()


def network(seed=0, *more):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 40), nn.Tanh(), *more, nn.Linear(40, 2))


def batch(step, rank=RANK):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(SIZE * step + rank))


def sgd(model, **settings):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1, **settings})


def train(model, steps=3, optimizer=None, before=None, after=None, data=batch):
    optimizer = optimizer or sgd(model)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(data(step)).square().mean().backward()
        if before:
            before(step)
        optimizer.step()
        if after:
            after(step)
    return optimizer


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor.data)
        tensor.data /= SIZE


def averaging(model):
    return lambda _: average(weight.grad for weight in model.parameters())


def test_figures():
    """The record is compared with what this test computes itself."""
    model = DistributedDataParallel(network())
    optimizer = train(model, 1)
    loss = network()(batch(1)).square().mean()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    print(f"figures of rank {RANK}: {loss.item()} {norm.item()}")
    train(model, 299, optimizer)


def test_whole_batch():
    if RANK == 0:
        train(network(), 1, data=lambda step: torch.cat([batch(step, n) for n in range(SIZE)]))


def test_accumulation():
    model = DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for step in range(3):
        with model.no_sync():
            model(batch(step)).sum().backward()
        model(batch(step + 9)).sum().backward()
        optimizer.step()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            scheduler.step()
        optimizer.zero_grad()


def test_dropout_batch_norm_and_autocast():
    model = DistributedDataParallel(network(0, nn.BatchNorm1d(40), nn.Dropout()))
    torch.manual_seed(RANK)
    optimizer = sgd(model)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(batch(1)).sum()
    loss.backward()
    optimizer.step()


def test_weights_in_bfloat16():
    train(DistributedDataParallel(network().bfloat16()), data=lambda step: batch(step).bfloat16())


def test_loss_scale():
    model = DistributedDataParallel(network())
    optimizer = sgd(model)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(batch(1)).square().mean()).backward()
    scaler.step(optimizer)


def test_closure():
    model = DistributedDataParallel(network())
    optimizer = sgd(model)
    optimizer.step(lambda: model(batch(1)).square().mean().backward())


def test_sparse_gradients():
    model = DistributedDataParallel(nn.Embedding(50, 4, sparse=True))
    train(model, data=lambda step: torch.tensor([step, RANK, 7]))


def test_two_models_and_one_that_only_rank_0_trains():
    if RANK == 0:
        train(network(5))
    models = [DistributedDataParallel(network(seed)) for seed in (1, 2)]
    for model in models:
        train(model)


@pytest.mark.parametrize("original", [False, True])
def test_fsdp_1(original):
    cpu = torch.device("cpu")
    train(FullyShardedDataParallel(network(), device_id=cpu, use_orig_params=original))


def test_fsdp_2():
    train(fully_shard(network(), mesh=init_device_mesh("cpu", (SIZE,))))


def test_pipeline():
    torch.manual_seed(RANK)
    layer = nn.Linear(8, 8)
    stage = PipelineStage(layer, RANK, SIZE, torch.device("cpu"))
    train(stage.submod)


def test_zero():
    model = DistributedDataParallel(network())
    train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1))


def test_subgroup():
    group = dist.new_group([0, 2])
    train(network(1) if RANK == 1 else DistributedDataParallel(network(), process_group=group))


def test_uneven_inputs():
    model = DistributedDataParallel(network())
    optimizer = sgd(model)
    for _ in range(2):
        with Join([model]):
            train(model, 2 + RANK, optimizer)


def test_average_after_each_step():
    model = network()
    train(model, 20, after=lambda _: average(model.parameters()))


def test_rank_0_loads_other_weights_afterwards():
    model = DistributedDataParallel(network())
    optimizer = train(model, 13)
    if RANK == 0:
        for weight in model.parameters():
            weight.data.zero_()
    del optimizer


def test_declared_local():
    model = network()
    model.add_module("expert", nn.Linear(2, 2 + RANK))
    train(model, before=lambda _: average(weight.grad for weight in model[:3].parameters()))


def train_baseline():
    train(network())


def test_declared_baseline():
    train(DistributedDataParallel(network()))
    train_baseline()


def test_undeclared_baseline():
    train(DistributedDataParallel(network()))
    train(network())


def test_wrapped_model_in_a_declared_function():
    model = DistributedDataParallel(network())

    def train_baseline():
        train(model.module)

    train_baseline()


def classify(model, ranks, order=(0, 1, 2, 3), scale=lambda loss: loss):
    optimizer = sgd(model)
    inputs = torch.cat([batch(1, rank) for rank in ranks])
    labels = torch.tensor([0, 0, 1, 1])[list(order)].repeat(len(ranks))
    scale(nn.functional.cross_entropy(model(inputs), labels)).backward()
    optimizer.step()


def test_labels():
    classify(DistributedDataParallel(network()), [RANK])


def test_labels_of_the_whole_batch():
    classify(network(), range(SIZE))


def test_labels_of_a_scaled_loss():
    classify(network(), range(SIZE), scale=torch.amp.GradScaler("cpu").scale)


def test_shuffled_labels():
    classify(network(), range(SIZE), order=(2, 1, 0, 3))


def test_a_checkpointed_loss_is_not_computed_again():
    model = DistributedDataParallel(network())
    optimizer = sgd(model)
    calls = []

    def loss(outputs):
        calls.append(None)
        return nn.functional.mse_loss(outputs, torch.ones(4, 2))

    checkpoint(loss, model(batch(1)), use_reentrant=False).backward()
    optimizer.step()
    assert len(calls) == 2


def test_cuda_graph(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    train(DistributedDataParallel(network()))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    torch.optim.SGD([torch.ones(1).as_subclass(OnGpu)]).step()


def test_opaque_weights():
    class Opaque(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    train(DistributedDataParallel(network()))
    torch.optim.SGD([torch.Tensor._make_wrapper_subclass(Opaque, [1])]).step()


def test_fused_optimizer():
    train(DistributedDataParallel(network()))
    DistributedDataParallel(network())._register_fused_optim(torch.optim.SGD, 0.1)


def test_same_batch():
    train(DistributedDataParallel(network()), data=lambda step: batch(step, 0))


def test_nan_everywhere():
    train(DistributedDataParallel(network()), data=lambda step: batch(step) * torch.nan)


def test_rate_of_zero():
    model = DistributedDataParallel(network())
    train(model, optimizer=sgd(model, lr=0))


def test_the_program_sees_no_hook():
    model = DistributedDataParallel(network())
    state = torch.get_rng_state()
    optimizer = train(model)
    assert torch.equal(state, torch.get_rng_state())
    saved = io.BytesIO()
    torch.save([model.module, optimizer], saved)
    assert b"harness" not in saved.getvalue()
    torch.jit.script(model.module)(batch(1))
    torch.func.vmap(model.module)(batch(1))
    traced = make_fx(model.module)(batch(1))
    assert "aten.sum" not in traced.code
    layer = nn.Linear(8, 1)
    train(layer, 0)
    weight = weakref.ref(layer.weight)
    del layer
    assert weight() is None


def test_bypassed_wrapper():
    train(DistributedDataParallel(network()).module)


def test_no_broadcast():
    model = network(seed=RANK == 1)
    train(model, before=averaging(model))


def test_noise_by_hand():
    model = DistributedDataParallel(network())
    torch.manual_seed(RANK == 2)
    train(model, before=lambda _: model.module[0].bias.data.add_(torch.randn(40)))


def test_other_rate():
    model = DistributedDataParallel(network())
    train(model, optimizer=sgd(model, lr=0.2 if RANK == 0 else 0.1))


def test_late_drift():
    model = DistributedDataParallel(network())

    def flip_one_bit(step):
        if step == 70 and RANK == 2:
            model.module[0].weight.data.view(torch.int32)[3, 5] ^= 1 << 12

    train(model, 75, after=flip_one_bit)


def test_skipped_step():
    model = DistributedDataParallel(network())
    optimizer = train(model, 12)
    model(batch(1)).sum().backward()
    if RANK != 1:
        optimizer.step()


def test_frozen_weights_differ():
    model = network(seed=0)
    model[0].bias.requires_grad_(False).add_(RANK == 2)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.1)
    train(model, optimizer=optimizer, before=lambda _: average(one.grad for one in trained))


def test_wrong_in_a_subgroup():
    group = dist.new_group([1, 2])
    if RANK:
        model = DistributedDataParallel(network(), process_group=group)
        with model.no_sync():
            train(model)


def test_optimizer_holds_copies():
    model = network()
    train(DistributedDataParallel(model), optimizer=sgd(copy.deepcopy(model)))


class Compiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, inputs):
        return nn.Softmax(1)(self.layers(inputs))


def test_compiled():
    model = Compiled()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with warnings.catch_warnings(), torch._dynamo.config.patch(error_on_recompile=True):
        warnings.filterwarnings("error", ".*global hooks")
        train(compiled, 12, before=averaging(model))


def test_compiled_step_without_average():
    model = network()
    optimizer = sgd(model)

    @torch.compile(backend="eager")
    def step(inputs):
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()

    for number in range(3):
        step(batch(number))
