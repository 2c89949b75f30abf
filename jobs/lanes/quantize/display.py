"""How the results of the lanes that round a model are shown."""

from launcher.lane import Display, Listing

LAYERS_FILE = "layers.json"

DISPLAY = Display(
    artifact="model",
    listings=(
        Listing("Matrices, by the KL that each is predicted to cost", LAYERS_FILE, largest_first="predicted_kl"),
    ),
)
