from .commands.audit import audit as audit
from .commands.evaluate import evaluate as evaluate
from .commands.export import export as export
from .commands.fit import fit as fit
from .settings import Settings as Settings
