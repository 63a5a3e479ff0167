import pytest
import torch

from monai_dtsc.networks import Classifier, clean_copy

VIT = "vit_tiny_patch16_224"


def unseen_pixels(network, size):
    images = torch.rand(1, 1, *size, generator=torch.Generator().manual_seed(0)).requires_grad_()
    network.eval()(images)[0, 0].backward()
    return int((images.grad[0, 0].view(*size[:2], -1) == 0).all(dim=2).sum())


@pytest.mark.parametrize(("backbone", "size"), [(VIT, (44, 44)), (VIT, (32, 47, 2)), ("test_convnext", (35, 34))])
def test_every_pixel_reaches_the_logits(backbone, size):
    assert unseen_pixels(Classifier(backbone, 1, 2, size), size) == 0


def test_weights_that_were_trained_on_cropped_input_predict_as_they_did():
    trained, images = Classifier(VIT, 1, 2, (44, 44)).eval(), torch.rand(2, 1, 44, 44)
    reopened = Classifier(VIT, 1, 2, (44, 44)).eval()
    reopened.load_state_dict({key: value for key, value in trained.state_dict().items() if key != "shrinks"})
    expected = trained.head(trained.backbone((images - trained.mean) / trained.std))
    assert torch.equal(reopened(images), expected) and "shrinks" not in reopened.state_dict()
    assert unseen_pixels(reopened, (44, 44)) == 44**2 - 32**2

    tuned = clean_copy(reopened)
    tuned.see_whole_input()
    reopened.load_state_dict(trained.state_dict())
    assert torch.equal(reopened(images), trained(images)) and torch.equal(tuned(images), trained(images))


def test_weights_move_to_a_size_that_the_patches_divide():
    network = Classifier("test_convnext", 1, 2, (32, 32))
    network.load_state_dict(Classifier("test_convnext", 1, 2, (35, 35)).state_dict())
    assert "shrinks" not in network.state_dict()
