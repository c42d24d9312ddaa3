"""Save a policy that has no trainer, in the way that a trainer saves its own."""

from contextlib import closing

from burnish.models.files.writer import TensorWriter
from burnish.models.save import save_policy_metadata
from burnish.models.saved_weights import SavedWeights


def save_policy(policy, source, folder):
    save_policy_metadata(policy, source, folder)
    weights = SavedWeights(policy, policy.hardware.dtype)
    with closing(TensorWriter()) as writer:
        weights.write(lambda name: policy.get_parameter(name).detach(), writer, folder, 0, [0])
        writer.flush()
