"""The judge of training functions: a job that is a plain PyTorch loop, in one process, with no sharding.

Only the order of the samples and the seeds are the package's.
"""

import copy

import torch
from torch.utils.data import default_collate

from elastic_fsdp.data.order.cursor import Cursor
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.training.model.factory import seed_for_models
from tests.support.plain import one_thread


class PlainJob:
    device, rank, world_size = torch.device("cpu"), 0, 1

    def __init__(self, function, config):
        self.config, self.models, self.step = config, {}, 0
        with one_thread(), torch.random.fork_rng():
            seed_for_models(config.seed)
            function(self)

    @property
    def model(self):
        return torch.nn.ModuleDict(self.models) if len(self.models) > 1 else next(iter(self.models.values()))

    @property
    def weights(self):
        return dict(self.model.state_dict())

    def shard(self, model, name=None, blocks=None):
        self.models[name or str(len(self.models))] = model = model if isinstance(model, torch.nn.Module) else model()
        return model

    def track(self, **objects):
        pass

    def log(self, metrics, weight=None):
        pass

    def steps(self, data, collate=default_collate, evaluate=None):
        order, size = Cursor(data, self.config), self.config.global_batch
        for step in range(self.config.steps):
            self.step = step
            samples = [data[each.run().first] for each in order.draw(range(step * size, (step + 1) * size))]
            seed_all(self.config.seed, step, 0, "step")
            yield PlainStep(self, samples, collate)


class PlainStep:
    skipped = False

    def __init__(self, job, samples, collate):
        self.number, self.job, self.walks = job.step + 1, job, 0
        size = job.config.micro_batch
        self.batches = [(collate(part := samples[at : at + size]), len(part)) for at in range(0, len(samples), size)]

    def __iter__(self):
        seed, step, self.losses = self.job.config.seed, self.job.step, []
        for index, (batch, size) in enumerate(self.batches):
            self.size = size
            seed_all(seed, step, index, f"forward {self.walks}" if self.walks else "forward")
            yield copy.deepcopy(batch)
        if self.losses:
            loss = sum(each[0] for each in self.losses) / sum(each[1] for each in self.losses)
            loss.backward()
            self.metrics = {"loss": loss.item()}
        seed_all(seed, step, self.walks, "update")
        self.walks += 1

    def backward(self, loss):
        self.losses.append(loss if isinstance(loss, tuple) else (loss * self.size, self.size))

    def clip_grad_norm(self, max_norm, parameters=None):
        return float(torch.nn.utils.clip_grad_norm_(parameters or self.job.model.parameters(), max_norm))
