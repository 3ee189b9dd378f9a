"""Right and wrong training with Horovod's PyTorch optimizer, on 2 ranks."""

import horovod.torch as hvd
import torch

ALONE = [hvd.ProcessSet([0]), hvd.ProcessSet([1])]
hvd.init(process_sets=ALONE)
RANK = hvd.rank()


def prepare(seed=0, **settings):
    torch.manual_seed(seed)
    model = torch.nn.Linear(8, 2)
    plain = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(RANK + 10)
    return model, hvd.DistributedOptimizer(plain, model.named_parameters(), **settings)


def train(model, optimizer, steps):
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return loss.item()


def test_figures():
    model, optimizer = prepare()
    loss = train(model, optimizer, 1)
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    print(f"figures of rank {RANK}: {loss} {norm.item()}")


def test_no_broadcast():
    train(*prepare(seed=RANK), 2)


def test_process_sets():
    train(*prepare(process_set=ALONE[RANK]), 2)


def test_uneven_inputs():
    model, optimizer = prepare()
    for _ in range(2):
        train(model, optimizer, 2 + RANK)
        hvd.broadcast_parameters(model.state_dict(), hvd.join())
