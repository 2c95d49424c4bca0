"""The `BatchSource` that augments images with Pillow on the host."""

from functools import partial

from PIL import Image
from torch import Tensor

from clip_distill.data.dataset import Indices
from clip_distill.models.towers import DualEncoder
from clip_distill.students.model import Student
from clip_distill.training.augmentation import augment_image, create_view_rng
from clip_distill.training.batch_source import BatchConfig, BatchSource, PreparedViews, request_all_views
from clip_distill.training.corpus import Corpus
from clip_distill.training.image_cache import ImageCache, stack_images
from clip_distill.training.sampler import ShardRequest


class HostBatchSource(BatchSource):
    def __init__(
        self, corpus: Corpus, student: Student, online_teacher: DualEncoder | None, config: BatchConfig
    ) -> None:
        super().__init__(corpus, student, online_teacher, config)
        self._images = ImageCache(corpus.dataset.image_refs, student.image.preprocess, config.training.pixel_memory)

    def _load_plain_images(self, indices: Indices) -> Tensor:
        return stack_images(self._images.load_image, indices, self._images.preprocess.size).to(self._device)

    def _prepare_images(self, request: ShardRequest) -> PreparedViews:
        """Each image becomes a random view, or one of its fixed views that has a teacher embedding."""
        sampler, step, indices, _ = request
        dataset, fixed_views = self.corpus.dataset, self.corpus.view_embeddings
        view_indices = sampler.create_rng("fixed", step).integers(-1, len(fixed_views), len(indices))
        for view_index, embeddings in enumerate(fixed_views):
            view_indices[(view_indices == view_index) & (embeddings.rows[indices] < 0)] = -1
        augmentation, can_flip = self._config.augmentation, self.corpus.can_flip(indices)
        without_flip = augmentation.model_copy(update={"flip": False})
        if augmentation.flip:
            view_indices[~can_flip] = -1  # a fixed view may be flipped

        def create_view(images: ImageCache, position: int) -> Image.Image:
            index, view_index = int(indices[position]), int(view_indices[position])
            if view_index < 0:
                rng = sampler.create_rng("view", step, index)
            else:
                rng = create_view_rng(dataset, index, view_index)
            return augment_image(images.load_image(index), augmentation if can_flip[position] else without_flip, rng)

        pixels = stack_images(partial(create_view, self._images), request.shard, self._images.preprocess.size)
        teacher_views = None
        if self._online_teacher:
            tower = self._online_teacher.image
            uncached = ImageCache(dataset.image_refs, tower.preprocess, 0)
            views = [create_view(uncached, position) for position in request.shard]
            teacher_views = request_all_views(request, tower.prepare_inputs(views))
        return PreparedViews((pixels, *self._sample_feature_mask(request)), teacher_views, view_indices=view_indices)
