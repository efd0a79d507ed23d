# Identifiers that commit ab63524 (format 1) gives to the first MNIST test image, attacked from mnist-cw-a with
# levels=256. Each attack has a case with its defaults, and one with every setting changed. Do not regenerate them.
# `revision` is given where an attack has changed since then.
- attack: {name: minnorm, steps: 100}
  revision: 1
  expected: {cell_id: 1d14a03490412c6ac729ce66, example_id: 0ec466f3d3be5d8f41673271}
- attack: {name: minnorm, kappa: 5, norm: elastic, beta: 0.01, steps: 2, clean_share: 0.5, diversity: 0.5, smoothing: 1}
  revision: 1
  expected: {cell_id: d86de55e783160f9e5b70ff2, example_id: 7a038472634c7db20f22bbca}
- attack: {name: cw_l2}
  expected: {cell_id: d38fb7864068725104c53e49, example_id: c0e8fc9d9db42f07f2b4bd45}
- attack: {name: cw_l2, kappa: 5, initial_c: 0.5, steps: 2, abort_early: false, search_steps: 2, step_size: 0.1, objective: f5, box: projected, restarts: 2, diversity: 0.5, smoothing: 1}
  expected: {cell_id: 6004773ae7a21ebdac80fb11, example_id: 1547236e64b8641a30cf5a02}
- attack: {name: cw_l0}
  expected: {cell_id: caa3476b3eac2fb59877ad4d, example_id: 684f32a21399b559aee1d050}
- attack: {name: cw_l0, kappa: 5, initial_c: 0.5, steps: 2, largest_c: 0.6, step_size: 0.1, abort_early: false}
  expected: {cell_id: 8c002081c87f5aaf320d9cb7, example_id: c3458715e6efde106a068390}
- attack: {name: cw_linf}
  expected: {cell_id: ff85d72121d053060af4cfd6, example_id: f05278b12e5eb941d60d1f59}
- attack: {name: cw_linf, kappa: 5, initial_c: 0.5, steps: 2, largest_c: 0.6, step_size: 0.1, abort_early: true}
  expected: {cell_id: a7ff219ec4edad63bf2a8977, example_id: 12f0dcc2b9b51e138ca24b59}
- attack: {name: ead}
  expected: {cell_id: d4c26db7eed56f9398b4b534, example_id: e265c553c04330fcd8078985}
- attack: {name: ead, kappa: 5, initial_c: 0.5, steps: 2, abort_early: true, search_steps: 2, step_size: 0.1, beta: 0.01, rule: l1, diversity: 0.5, smoothing: 1}
  expected: {cell_id: 4268004aecfc092e1ece401a, example_id: 5cb3366997df86219851cdb6}
- attack: {name: pgd}
  expected: {cell_id: 93257b2956aa3285af899f11, example_id: a75fe87f3e63e88ec1d2139f}
- attack: {name: pgd, epsilon: 0.5, norm: l2, loss: margin, diversity: 0.5, smoothing: 1, steps: 2, step_size: 0.1, momentum: 0.5, restarts: 2, stop_early: true}
  expected: {cell_id: d541ac59a07406f9ae73d817, example_id: 60160bf3f3c0dbd95da63227}
- attack: {name: ifgm}
  expected: {cell_id: b1362199f0650682a36ce8bc, example_id: 0f133c12f65faa1143bb2d62}
- attack: {name: ifgm, epsilon: 0.5, norm: l2, loss: margin, diversity: 0.5, smoothing: 1, steps: 2, step_size: 0.1, momentum: 0.5}
  expected: {cell_id: c0a090da28920ab4e26005f9, example_id: 440b1160c798565feb981efc}
- attack: {name: fgsm}
  expected: {cell_id: 9c5ec0f7a8259cd5ae956f8a, example_id: 9f6540291b405635d735f5e6}
- attack: {name: fgsm, epsilon: 0.5, norm: l2, loss: margin, diversity: 0.5, smoothing: 1}
  expected: {cell_id: 9bd19f8ef57a8f2314916457, example_id: 590552b44879adb9f6704dc3}
- attack: {name: fgs}
  expected: {cell_id: 2cb68520be6f82b1c70d34bf, example_id: b08eea9f79c8e45372f0a49b}
- attack: {name: fgs, kappa: 5, step_size: 0.1, largest_epsilon: 0.2}
  expected: {cell_id: 984daa0916f2848bf7bec5dc, example_id: c55d164b33b21b43466b8681}
- attack: {name: igs}
  expected: {cell_id: 3ec50c5ae3a2e433c37aeb1a, example_id: f08a59f6ae3cc9ac4661f37e}
- attack: {name: igs, kappa: 5, step_size: 0.1, largest_epsilon: 0.2, extra_steps: 1}
  expected: {cell_id: ff2bba91c342c672cfff266a, example_id: 5cf3b0533674c1c17a9b7db5}
- attack: {name: jsma}
  expected: {cell_id: 04a34264aafb3f4454331362, example_id: caf24878675a2d9f2d0ad403}
- attack: {name: jsma, kappa: 5, outputs: probabilities, steps: 2}
  expected: {cell_id: 81b3008c409e14d35edf99dd, example_id: 77fdd91530021ab1e87b254b}
- attack: {name: deepfool}
  expected: {cell_id: 92d9b4ffa4e8818eefead5fc, example_id: c22e6d4e90a8265da3a397f6}
- attack: {name: deepfool, kappa: 5, steps: 2, overshoot: 0.1}
  expected: {cell_id: 7642cba1e81e4403f0f1c128, example_id: c772af080b100605459e3c8b}
- attack: {name: lbfgs}
  expected: {cell_id: b7a27b90a4906359318c6b7c, example_id: 7990eac67408c2e615424a6f}
- attack: {name: lbfgs, kappa: 5, initial_c: 0.5, steps: 2, abort_early: true, search_steps: 2}
  expected: {cell_id: 951584703d7d0427b6f0f780, example_id: b6a86fba093ed6e68858fcf8}
- attack: {name: minnorm, steps: 100}
  revision: 1
  config: {goal: random, seed: 3}
  expected: {cell_id: 26b68b26f6920df5b46ff129, example_id: 147b0cfb6246e771c5afcf4a}
- attack: {name: minnorm, steps: 100}
  revision: 1
  config: {goal: all, most_targets: 1}
  expected: {cell_id: 86fced8fc6022d6dc24dad72, example_id: d8ba65acd94ed8f53c4a1d34}
- attack: {name: minnorm, steps: 100}
  revision: 1
  config: {goal: least_likely}
  expected: {cell_id: dc01d9f0abb7e90e685c536e, example_id: d08e3837067a558b3d273f8a}
- attack: {name: minnorm, steps: 100}
  revision: 1
  config: {goal: 3}
  expected: {cell_id: 251ec3b68bc0f46df2128c98, example_id: d2b8139dc874c8e61751c4de}
- attack: {name: minnorm, steps: 100}
  revision: 1
  config: {levels: null}
  expected: {cell_id: 6ca004e9b99e867677162358, example_id: a68ac589986591a62e5548bc}
- attack: {name: minnorm, steps: 100}
  revision: 1
  config: {levels: auto}
  expected: {cell_id: 1d14a03490412c6ac729ce66, example_id: 0ec466f3d3be5d8f41673271}
- attack: {name: minnorm, steps: 100}
  revision: 1
  config: {sources: [[mnist-cw-a, mnist-cw-b]]}
  expected: {cell_id: e963cc6d6fef8e6ddf99ba49, example_id: 889433f951898d1d0b9867d8}
- attack: {name: minnorm, steps: 100}
  revision: 1
  config: {sources: [{members: [mnist-cw-a, mnist-cw-b], weights: [3, 1], fusion: probabilities}]}
  expected: {cell_id: 4a61438799f44e078b80ad5a, example_id: 9246125d13307f2e8885e331}
# These attacks were added in format 3.
- attack: {name: maxmargin}
  expected: {cell_id: "15b5b792b60eea48a5cc6122", example_id: "4b97d53b8469458f72fa4033"}
- attack: {name: maxmargin, epsilon: 0.5, norm: l2, effort: 2, eot_samples: 5}
  expected: {cell_id: "9da62edd724d8947d424d642", example_id: "6c1f291f659b05cdc560c0cb"}
- attack: {name: autoattack}
  expected: {cell_id: "423b492304f363c6463e1d15", example_id: "fcc7201a61a7b95764688257"}
- attack: {name: autoattack, epsilon: 0.5, norm: l2, version: rand, eot_samples: 5}
  expected: {cell_id: "b2f5f24bcadbae5bf67ee6d2", example_id: "e425432dc4f64fddd95ab8da"}
- attack: {name: apgd}
  expected: {cell_id: "2e2c7cb3f7f97d2eddec49bf", example_id: "6fcacc47fcde832d5e518572"}
- attack: {name: apgd, epsilon: 0.5, norm: l2, loss: dlr, steps: 7, restarts: 2, target_count: 3, eot_samples: 5}
  expected: {cell_id: "24d4ab7db3a647d2daed7b5f", example_id: "8671c5613cd6d04b3de2414e"}
- attack: {name: fab}
  expected: {cell_id: "64b4f2fa8e8ff63fd83a65f3", example_id: "3e36fd2d35d8900c2f679055"}
- attack: {name: fab, epsilon: 0.5, norm: l2, steps: 7, target_count: 3}
  expected: {cell_id: "3c2abd43b9d714a442ad93a5", example_id: "9c6b8d641f8f52dd1f872e00"}
- attack: {name: square}
  expected: {cell_id: "f5d0f32c7b71b7a2808b8175", example_id: "16d33491e7ced759d6b6e8b2"}
- attack: {name: square, epsilon: 0.5, norm: l2, queries: 70, initial_area: 0.5}
  expected: {cell_id: "50aaf31fba2412d24ba6d1ab", example_id: "6a6d10715eb2009cc9ef28f5"}
# These attacks and revisions were added in format 4.
- attack: {name: minnorm}
  expected: {cell_id: "4629e570e626956d52ce3676", example_id: "d4da81604e9a448b46deaf33"}
- attack: {name: minnorm, method: di}
  expected: {cell_id: "77bc2582a83dba9a052ebfc6", example_id: "854e190d90cb28677bdc223b"}
- attack: {name: transfer}
  revision: 1
  expected: {cell_id: "dda96b25067143219149e2d4", example_id: "8d5211c5512086e2d4f8bac1"}
- attack: {name: transfer, epsilon: 0.5, norm: l2, method: mi+di, steps: 7, step_size: 0.1, momentum: 0.5}
  revision: 1
  expected: {cell_id: "a2fddef5f897bbae1ff181c1", example_id: "2960348ad049d59f30da2717"}
