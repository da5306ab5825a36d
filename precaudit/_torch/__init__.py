"""Every private torch name that precaudit uses, so that a torch upgrade touches one package."""

from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_leaves, tree_map, tree_unflatten

from precaudit._torch.compiler import *
from precaudit._torch.dispatch import *
from precaudit._torch.distributed import *
from precaudit._torch.flags import *
from precaudit._torch.hooking import *
from precaudit._torch.library import *
from precaudit._torch.modules import *
from precaudit._torch.tensors import *
from precaudit._torch.threads import *
