"""`edge-calibrate`: calibrates and verifies on site, without PyTorch."""

from calibration.cli.camera import capture_images, correct_images, set_up_camera
from calibration.cli.thresholds import fit_thresholds
from calibration.cli.verify import verify_model
from edge_runtime.cli import create_app

app = create_app(no_args_is_help=True, help="Fit thresholds or a camera, or verify a model.")
app.command("thresholds")(fit_thresholds)
app.command("verify")(verify_model)
app.command("camera")(set_up_camera)
app.command("capture")(capture_images)
app.command("correct")(correct_images)
