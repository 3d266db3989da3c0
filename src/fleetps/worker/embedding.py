from fleetps.modules import SparseEmbedding as SparseEmbedding
from fleetps.modules import SparseEmbeddingBag as SparseEmbeddingBag
