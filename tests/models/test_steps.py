import pytest
import torch
from torch import nn

from benchlib import InputError, Unsupported, models
from benchlib.calls.stopwatch import Stopwatch
from benchlib.machine.devices import Cpu


def small():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, models.CLASSES)
    )


def test_inference_is_in_eval_mode_without_autograd():
    model = small()
    _, output = Stopwatch(models.inference(model, models.images(2, 4)[0]), Cpu()).call()
    assert not model.training
    assert not output.requires_grad


def test_every_training_step_is_the_same_step():
    model = small().eval()
    workload = models.training(model, *models.images(2, 4))
    watch, start = Stopwatch(workload, Cpu()), model[3].weight.detach().clone()
    watch.call()
    first = workload.output()
    assert model.training
    assert list(workload.phases) == ["forward", "backward", "update"]
    torch.testing.assert_close(model[3].weight, start - 0.01 * model[3].weight.grad)
    watch.sample(200)
    torch.testing.assert_close(workload.output(), first, rtol=1e-4, atol=1e-5)


def test_labels_stay_in_range_at_large_batches_and_images_need_not_be_square():
    pixels, labels = models.images(5000, "2x3")
    assert pixels.shape == (5000, 3, 2, 3)
    assert 0 <= labels.min() <= labels.max() < models.CLASSES


def test_auxiliary_heads_are_trained():
    model = models.build("googlenet")
    Stopwatch(models.training(model, *models.images(2, 64)), Cpu()).call()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_inception_can_not_train_on_one_image():
    workload = models.training(models.build("inception_v3"), *models.images(1, 299))
    with pytest.raises(Unsupported, match="Use a larger batch"):
        Stopwatch(workload, Cpu()).call()


def test_resnet200_has_two_hundred_layers():
    with torch.device("meta"):
        model = models.build("ResNet-200", "meta")
    layers = [n for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    assert sum("downsample" not in name for name in layers) == 200


def test_a_size_with_channels_is_refused():
    with pytest.raises(InputError, match="a height and a width"):
        models.images(1, "3x224x224")


def test_only_the_benchmarks_own_steps_are_undone():
    model, batch = small(), models.images(2, 4)
    models.classification_loss(model(batch[0]), batch[1]).backward()  # the user's own training
    start = model[3].weight.detach().clone()
    for _ in range(2):  # the second workload must undo the last step of the first
        workload = models.training(model, *batch)
        workload.reset()
        torch.testing.assert_close(model[3].weight, start)
        Stopwatch(workload, Cpu()).call()
