"""A decode step over a paged FP8 cache, in plain PyTorch. The kernel reads the pages as they are stored."""

import torch

import fuseattn

BATCH, HEADS, KV_HEADS, SIZE, PAGE, PAGES_EACH = 4, 8, 2, 128, 16, 32


def step(q, k, v, codes, scales, table, lengths):
    """Stores each sequence's new key and value, and attends to all that it has so far."""
    new = torch.stack([k, v]).float()
    scale = new.abs().amax(-1, keepdim=True) / 448
    page, slot = table.gather(1, lengths[:, None] // PAGE)[:, 0], lengths % PAGE
    codes[:, page, slot], scales[:, page, slot] = (new / scale).to(codes.dtype), scale

    cache = (codes[:, table].float() * scales[:, table]).to(q.dtype)
    keys, values = cache.flatten(2, 3).transpose(2, 3).unbind()
    scores = q.view(BATCH, KV_HEADS, -1, SIZE) @ keys.mT / SIZE**0.5
    unused = torch.arange(keys.shape[2], device=q.device) > lengths.view(-1, 1, 1, 1)
    return (scores.masked_fill(unused, -torch.inf).softmax(-1) @ values).flatten(1, 2)


def main():
    pages = BATCH * PAGES_EACH
    codes = (torch.randn(2, pages, PAGE, KV_HEADS, SIZE) * 64).to(torch.float8_e4m3fn)
    scales, table = torch.full((2, pages, PAGE, KV_HEADS, 1), 1 / 64), torch.randperm(pages).view(BATCH, -1)
    lengths = torch.tensor([3, 100, 250, 500])
    compiled = torch.compile(step, backend="fuseattn")
    for _ in range(3):
        q, k, v = (torch.randn(BATCH, heads, SIZE, dtype=torch.bfloat16) for heads in (HEADS, KV_HEADS, KV_HEADS))
        args = (q, k, v, codes, scales, table, lengths)
        torch.testing.assert_close(compiled(*args), step(*args), atol=0.04, rtol=0.02)
        lengths += 1
    print(fuseattn.explain(step, *args))
    print("Matches eager.")


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    main()
