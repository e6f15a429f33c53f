"""A logdir as TensorBoard's own reader has it, with sampling and purging off."""

from collections import defaultdict

from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.hparams import plugin_data_pb2
from tensorboard.util.tensor_util import make_ndarray


def multiplexer(logdir):
    found = EventMultiplexer(tensor_size_guidance=_Unlimited(scalars=0), purge_orphaned_data=False)
    return found.AddRunsFromDirectory(str(logdir)).Reload()


class _Unlimited(dict):
    """TensorBoard asks this how many points to keep of each plugin. 0 is all."""

    def get(self, plugin, default=None):
        return 0


def view(logdir):
    """For each plugin, run and tag: every step, wall time and value."""
    found, series = multiplexer(logdir), defaultdict(dict)
    for run, tags in found.Runs().items():
        for tag in tags["tensors"]:
            plugin = found.SummaryMetadata(run, tag).plugin_data.plugin_name
            events = found.Tensors(run, tag)
            series[plugin][run, tag] = [
                (each.step, each.wall_time, make_ndarray(each.tensor_proto)) for each in events
            ]
    return series


def hparams(logdir):
    found = {}
    for run, contents in multiplexer(logdir).PluginRunToTagToContent("hparams").items():
        if content := contents.get("_hparams_/session_start_info"):
            values = plugin_data_pb2.HParamsPluginData.FromString(
                content
            ).session_start_info.hparams
            found[run] = {k: getattr(v, v.WhichOneof("kind")) for k, v in values.items()}
    return found
