"""Property-based specs for portensor's ops, and the checks that hold any backend to them."""

from .checks import CHECKS
from .effort import Effort
from .spec import Call, Spec
from .specs import SPECS
from .targets import TARGETS, Target, Unavailable

__all__ = ["CHECKS", "SPECS", "TARGETS", "Call", "Effort", "Spec", "Target", "Unavailable"]
