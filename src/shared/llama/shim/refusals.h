#pragma once

// Tells a lack of memory from any other failure. llama.cpp returns the same for both, so each
// allocator's own result is noted.

// For a lack of memory that is no allocator's refusal.
void note_refusal();
