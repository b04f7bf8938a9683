#include "check.h"

const check random_checks[] = {{0}};
