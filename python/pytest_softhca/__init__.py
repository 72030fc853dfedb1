"""A fabric of software RDMA adapters for each test. plugin.py is what pytest loads."""

from .fabric import Fabric, SofthcaError
from .program import Program

__all__ = ["Fabric", "Program", "SofthcaError"]
