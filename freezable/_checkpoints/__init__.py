"""Saving and loading: weights, changes to weights, and which parts are frozen.

Most of a fine-tuned model is often as it was, so a checkpoint need not repeat it. The *base* is the
model before it trained. *Compact changes* store what differs from the base, and hashes of the rest,
by which a load onto another base is refused.

There are four jobs. Read each in this order.

1. Loading any weights. `load` has `load_weights`. `source` turns its argument into a flat dict,
   with `files` to read the disk, `nested` to look inside a training checkpoint, and `names` to
   rename keys. `plan` then checks that dict against the model, with `values` for one tensor,
   `own_loading` for modules that load themselves, `overlap` for tensors that share memory, and
   `quantised` for codes and their scales.
2. Saving changes. `changes` has `changed_state_dict`. `compact` is the stored format, and `rows`
   lets it store a part of a tensor. `base` fills in the rest when it is loaded.
3. The callbacks' `omit=`. `starting_values` tells what is unchanged. `omit` leaves that out of a
   checkpoint, since another file has it: a pretrained file, which `base_files` searches, or one of
   the run's own, which `shared` writes. `fetch` gets the values back.
4. Saving the freezes themselves: `freeze_state`, with its stored format in `state_format`.
"""
