#include "check.h"

const check embedding_checks[] = {{0}};
