"""Two epochs under Lightning, which save a checkpoint on the way, or go on from it."""

import argparse

import lightning
import task
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument(
    "--step", type=int, default=task.STEPS, help="of the checkpoint; by default after an epoch"
)
parser.add_argument("--resume", action="store_true")
parser.add_argument("--lose", choices=["optimizer", "scheduler", "random", "scaler"])
parser.add_argument("--fp16", action="store_true")
args = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.drop = task.Net(False), torch.nn.Dropout(0.2)

    def forward(self, x):
        return self.net(self.drop(x))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def train_dataloader(self):
        # Without a generator of its own, a loader draws a seed from the global one.
        return torch.utils.data.DataLoader(task.dataset(), task.BATCH, generator=torch.Generator())

    def configure_optimizers(self):
        optimizer = task.optimizer_for(self, 0.01)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["random"] = torch.get_rng_state()  # which Lightning does not save

    def on_load_checkpoint(self, checkpoint):
        if args.lose != "random":
            torch.set_rng_state(checkpoint["random"])
        if args.lose == "optimizer":
            checkpoint["optimizer_states"][0]["state"] = {}
        if args.lose == "scheduler":
            checkpoint["lr_schedulers"] = []
        if args.lose == "scaler":
            del checkpoint["MixedPrecision"]


plugins = []
if args.fp16:
    scaler = torch.amp.GradScaler("cpu", init_scale=16, growth_interval=2)
    plugins.append(lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler))
saving = ModelCheckpoint(
    args.folder, "{step}", every_n_train_steps=args.step, save_top_k=-1, enable_version_counter=False
)
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=2,
    plugins=plugins,
    callbacks=[saving],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Classifier(), ckpt_path=f"{args.folder}/step={args.step}.ckpt" if args.resume else None)
