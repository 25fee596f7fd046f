from .recalibration import recalibrate as recalibrate
from .request import Request as Request
from .verification.acceptance import verify as verify
