"""A GAN: two models and two optimizers in your own loop.

python examples/gan.py runs/gan
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import surefoot

torch.manual_seed(0)
points = torch.randn(512, 2) * 0.3 + 2
generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
for_generator = torch.optim.Adam(generator.parameters(), lr=0.005, betas=(0.5, 0.999))
for_critic = torch.optim.Adam(critic.parameters(), lr=0.005, betas=(0.5, 0.999))

state = {"model": generator, "critic": critic, "optimizers": [for_generator, for_critic]}
with surefoot.Run(sys.argv[1], state=state, seed=0) as run:
    for real in run.batches(points, batch_size=32, epochs=10):
        fake = generator(torch.randn(len(real), 4))

        critic_loss = (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean()
        for_critic.zero_grad()
        critic_loss.backward()
        for_critic.step()

        loss = F.softplus(-critic(fake)).mean()
        for_generator.zero_grad()
        loss.backward()
        for_generator.step()
        run.log(loss=loss, critic_loss=critic_loss)

print(f"mean of the samples {generator(torch.randn(1000, 4)).mean():.2f}")
