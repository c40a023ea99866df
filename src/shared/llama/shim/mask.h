#pragma once

// The mask of a step says which cells each token attends to. llama.cpp looks at every cell for each
// sequence to write it, while the card waits: 0.4 ms at a depth of 100,000, and 4 ms for 64
// clients. This writes most of it by the page.

struct llama_context;

// For the graph that the context has just built, within a `Focus`. A kind of mask that it does not
// know stays llama.cpp's.
void take_over_mask(llama_context *context);
