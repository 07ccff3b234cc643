"""The layouts that Milepost has a module for."""

from milepost.layouts.accelerate import Accelerate
from milepost.layouts.base import Layout
from milepost.layouts.composer import Composer
from milepost.layouts.dcp import Dcp
from milepost.layouts.deepspeed import DeepSpeed
from milepost.layouts.huggingface import HuggingFace
from milepost.layouts.lightning import Lightning
from milepost.layouts.megatron import Megatron
from milepost.layouts.nemo import NeMo
from milepost.layouts.numbered import Numbered
from milepost.layouts.orbax import Orbax
from milepost.layouts.verl import Verl

NUMBERED, DCP = Numbered(), Dcp()
# Layouts are tried in this order, so the most specific come first.
FRAMEWORKS = (Accelerate(), HuggingFace(), Megatron(), Verl(), Orbax(), Composer(), NeMo(), Lightning(), DeepSpeed())
LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in (*FRAMEWORKS, DCP, NUMBERED)}
