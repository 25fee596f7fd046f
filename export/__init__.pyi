from .gate import Gate as Gate
from .gate import Outcome as Outcome
from .graph import export_network as export_network
from .variants import fp16_variant as fp16_variant
from .variants import int8_variant as int8_variant
