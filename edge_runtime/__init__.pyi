from .errors import UserError as UserError
from .images import read_image as read_image
from .inspector import Inspector as Inspector
from .inspector import open_inspector as open_inspector
from .messages import Finding as Finding
from .messages import Result as Result
from .model_file import load_model as load_model
