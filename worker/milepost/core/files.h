#pragma once

#include "common.h"

enum { END_OF_FILE = 1 };

// Reads or writes all the bytes. Returns 0, a negated errno, or END_OF_FILE.
int transfer(bool writes, int descriptor, u8 *data, size_t length, int64_t offset);
