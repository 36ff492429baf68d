"""Trains under Lightning, Fabric, the Trainer or DistributedDataParallel: unwatched, watched and broken."""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skipscope


def with_lightning(broken):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1))
            self.head = nn.Linear(32, 4)

        def training_step(self, batch):
            logits = self.head(self.encoder(batch[0]))
            loss = F.cross_entropy(logits.softmax(1) if broken else logits, batch[1])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("validation", F.cross_entropy(self.head(self.encoder(batch[0])), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.02)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    inputs, model = torch.randn(640, 8), Classifier()
    data = DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), 16, shuffle=True)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    lightning.Trainer(
        max_epochs=3, accumulate_grad_batches=2, gradient_clip_val=1.0, accelerator="cpu", **quiet
    ).fit(model, data, data)
    return model


def with_fabric(broken):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
    plain, inputs = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)), torch.randn(1600, 8)
    model, optimizer = fabric.setup(plain, torch.optim.Adam(plain.parameters(), 0.02))
    data = fabric.setup_dataloaders(DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), 32))
    assert skipscope.diagnose(model, data, optimizer=optimizer, predict=False).verdict == "healthy"
    for inputs, labels in data:
        logits = model(inputs)
        optimizer.zero_grad()
        fabric.backward(F.cross_entropy(logits.softmax(1) if broken else logits, labels))
        optimizer.step()
    return plain


def with_trainer(broken):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=24, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    texts = [(torch.randint(24, ()) + torch.arange(int(torch.randint(6, 17, ())))) % 24 for _ in range(400)]

    def collate(batch):
        labels = nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(0), "attention_mask": (labels >= 0).long(), "labels": labels}

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=50,
            learning_rate=3.0 if broken else 0.01,
            warmup_steps=5,
            gradient_accumulation_steps=2,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
            remove_unused_columns=False,
        )
        transformers.Trainer(model, arguments, data_collator=collate, train_dataset=texts).train()
    return model


def with_processes(broken, gathers=False):
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
    if gathers:
        model[2].register_forward_hook(lambda *_: torch.distributed.all_reduce(torch.ones(1)))
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), 0.05, 0.9)
    torch.manual_seed(torch.distributed.get_rank())
    for _ in range(50):
        inputs = torch.randn(32, 8)
        optimizer.zero_grad()
        (parallel(inputs) - (inputs[:, 0] if broken else inputs[:, :1])).square().mean().backward()
        optimizer.step()
    return model


def watched(train, *arguments, **options):
    model = None
    torch.manual_seed(0)
    with skipscope.watch(**options) as run:
        model = train(*arguments)
    return model, json.loads(run.report.to_json())


def compare(name, folder):
    train, results = globals()[f"with_{name}"], {}
    if name == "processes":
        results["gathers"] = watched(train, False, True)[1]
    torch.manual_seed(0)
    alone = train(False)
    model, results["sound"] = watched(train, False, out=folder)
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)
    results["broken"] = watched(train, True, steps=40)[1]
    (folder / f"results{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    root, *names = sys.argv[1:]
    if "processes" in names:
        torch.distributed.init_process_group("gloo")
    for name in names:
        Path(root, name).mkdir(exist_ok=True)
        compare(name, Path(root, name))
    if "processes" in names:
        torch.distributed.destroy_process_group()
