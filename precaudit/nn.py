"""`SyncBatchNorm` that also runs on the CPU."""

from precaudit.emulate.sync_batch_norm import SyncBatchNorm

convert_sync_batchnorm = SyncBatchNorm.convert_sync_batchnorm

__all__ = ["SyncBatchNorm", "convert_sync_batchnorm"]
